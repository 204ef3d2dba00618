// Where a warp's stages come from: the copies of the weights to shared memory, and the loads of their scales.
#pragma once

#include "cuda/experts/tile/plan.h"
#include "cuda/ptx/portable.cuh"
#include "format/matrix.h"
#include "format/widen.h"

namespace wd::cuda {

constexpr int kStepColumns = 32;

template <class Codec>
struct StageShape {
  using Element = typename Codec::Element;
  static constexpr int kBits = Element::kBits;
  static constexpr int kColumns = stage_columns(kBits);
  static constexpr int kSteps = kColumns / kStepColumns;
  static constexpr int kStepBytes = kStepColumns * kBits / 8;
  static constexpr int kRowBytes = kSteps * kStepBytes;
  static constexpr int kHalfBytes = 8 * kRowBytes;

  // A row's scales are dealt out over the lanes of its quad: lane t holds spans t, t + 4, and so on.
  static constexpr int kSpan = Codec::kScaled ? Codec::kSpan : kColumns;
  static constexpr int kLaneSpans = ceil_div(kColumns / kSpan, 4);
  static constexpr bool kScalesOperand = kSpan < kStepColumns;  // too fine for the sums
  static constexpr bool kScalesSums = Codec::kScaled && !kScalesOperand;

  // Rows are stored with their pieces shuffled, so that what neighbouring rows read at once falls in different banks.
  static constexpr int kPieceBytes = kBits == 12 ? 16 : kStepBytes;
  static __device__ uint32_t place(int row, int byte) { return row * kRowBytes + (byte ^ (row * kPieceBytes % 128)); }
};

// A stage's scales as they were loaded, for the lane's row in each half of the tile.
template <class Codec>
struct StoredScales {
  static constexpr int kLaneSpans = StageShape<Codec>::kLaneSpans;
  uint32_t scales[2][kLaneSpans];
  uint32_t zero_points[2][kLaneSpans];  // bytes of two rows
  uint32_t odd_row;
};

// A tile is two halves of 8 rows. They have the same columns and scale blocks, but may be of different matrices.
struct Tile {
  int expert;
  int first_rows[2];
  int rows;  // any beyond these are not read
};

// One lane's share of a tile. Aiming is done once for a run of stages, so that each stage costs only a few additions.
// OneMatrix says that a tile is 16 neighbouring rows of one matrix, which takes fewer registers.
template <class Codec, bool OneMatrix>
class StageSource {
 public:
  using Shape = StageShape<Codec>;

  __device__ StageSource(const Matrix& low, const Matrix& high)
      : matrices_{&low, &high}, place_(Shape::place(copy_row(), copy_byte())) {}

  __device__ __forceinline__ void aim(const Tile& tile) {
    rows_ = tile.rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Matrix& matrix = *matrices_[half];
      weights_[half] = matrix.weights.at(tile.expert, tile.first_rows[half] + copy_row());
      // Rows and columns outside the matrix take the nearest scale: their weights and inputs are zeros.
      const int row = min(tile.first_rows[half] + lane_index() / 4, matrix.rows - 1);
      if constexpr (Codec::kScaled) scales_[half] = matrix.scale_row(tile.expert, row);
      if constexpr (Codec::kZeroPoints) zero_points_[half] = matrix.zero_points.at(tile.expert, row / 8) + row % 8 / 2;
    }
    odd_row_ = (tile.first_rows[0] + lane_index() / 4) % 2;
  }

  // Each copy covers 128 bytes of 4 rows. What lies outside the matrix becomes zeros.
  __device__ __forceinline__ void copy(uint32_t stage, int column, bool wide) const {
    // Places in a row are counted in columns, but in bytes for packed BF16, whose vectors hold parts of 32 columns.
    constexpr int kPlaceBits = Shape::kBits == 12 ? 8 : Shape::kBits;
    const int mine = places_in(column) + copy_byte() * 8 / kPlaceBits;
    // Stages are aligned, so this is a sum. Written as one, ptxas 13.0 may fold a uniform register into a copy that
    // also has a cache policy, and that instruction is illegal. `make check-sass` looks for it.
    const uint32_t first = Shape::kBits == 12 ? (stage + place_ / 128 * 128) ^ place_ % 128 : stage ^ place_;
    const auto each_vector = [&](const auto& copy_vector) {
#pragma unroll
      for (int row = 0; row < kTileRows; row += 4) {
        const int half = OneMatrix ? 0 : row / 8;
        const uint8_t* from = offset_by(weights_[half], mine >> 3, kPlaceBits);
        if (row != 8 * half)
          from = offset_by(from, static_cast<int>(matrices_[half]->weights.row_stride), row - 8 * half);
        const uint32_t to = (first ^ row * Shape::kPieceBytes % 128) + row * Shape::kRowBytes;
#pragma unroll
        for (int across = 0; across < Shape::kRowBytes; across += 128) {
          copy_vector(to + across, from + across, copy_row() < rows_ - row, mine + across * 8 / kPlaceBits);
        }
      }
    };
    const uint32_t columns = places_in(matrices_[0]->columns);
    if (wide) {
      const uint64_t policy = evict_first_policy();
      each_vector([&](uint32_t to, const uint8_t* from, bool row_inside, uint32_t at) {
        copy_16_async(to, from, row_inside && at < columns, policy);
      });
      return;
    }
#pragma unroll 1
    for (int byte = 0; byte < 16; byte += 4) {
      each_vector([&](uint32_t to, const uint8_t* from, bool row_inside, uint32_t at) {
        copy_4_async(to + byte, from + byte, row_inside && at + byte * 8 / kPlaceBits < columns);
      });
    }
  }

  __device__ __forceinline__ void load_scales(StoredScales<Codec>& stored, int column) const {
    if constexpr (Codec::kScaled) {
      uint32_t blocks[Shape::kLaneSpans];
#pragma unroll
      for (int i = 0; i < Shape::kLaneSpans; ++i) blocks[i] = block_of(column, i);
      const wd_dtype dtype = scale_dtype_of<Codec>(*matrices_[0]);
      if (dtype == WD_F32) {
        gather<uint32_t, 1>(stored.scales, scales_, blocks);
      } else if (dtype <= WD_F16) {
        gather<uint16_t, 1>(stored.scales, scales_, blocks);
      } else {
        gather<uint8_t, 1>(stored.scales, scales_, blocks);
      }
      if constexpr (Codec::kZeroPoints) {
        gather<uint8_t, 4>(stored.zero_points, zero_points_, blocks);
        stored.odd_row = odd_row_;
      }
    }
  }

  // Loading them this early would not do: a warp waits for all of its loads at once, and its inputs are needed sooner.
  __device__ __forceinline__ void prefetch_scales(int column) const {
    if constexpr (Codec::kScaled) {
      const int block = block_of(column, Shape::kLaneSpans - 1);
      for (int half = 0; half < 2; ++half) {
        prefetch_line(offset_by(scales_[half], block, dtype_bytes(scale_dtype_of<Codec>(*matrices_[0]))));
        if constexpr (Codec::kZeroPoints) prefetch_line(offset_by(zero_points_[half], block, 4));
      }
    }
  }

 private:
  __device__ int block_of(int column, int lane_span) const {
    const Matrix& matrix = *matrices_[0];
    const int last = matrix.columns - 1 + matrix.column_offset;
    return min(column + matrix.column_offset + (lane_index() % 4 + 4 * lane_span) * Shape::kSpan, last) >>
           matrix.block_columns_log2;
  }

  static __device__ int places_in(int columns) { return Shape::kBits == 12 ? columns + (columns >> 1) : columns; }
  static __device__ int copy_row() { return lane_index() / 8; }
  static __device__ int copy_byte() { return lane_index() % 8 * 16; }

  template <class T, int Stride>
  static __device__ __forceinline__ void gather(uint32_t (&values)[2][Shape::kLaneSpans],
                                                const uint8_t* const (&rows)[2],
                                                const uint32_t (&blocks)[Shape::kLaneSpans]) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kLaneSpans; ++i) {
      values[i % 2][i / 2] = load_global(reinterpret_cast<const T*>(rows[i % 2]) + uint64_t{blocks[i / 2]} * Stride);
    }
  }

  const Matrix* matrices_[2];
  uint32_t place_;
  const uint8_t* weights_[2];
  const uint8_t* scales_[2];
  const uint8_t* zero_points_[2];
  int rows_;
  int odd_row_;
};

}  // namespace wd::cuda
