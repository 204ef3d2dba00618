// Copies what comes with half of a tile's boxes: its rows' scales, zero points, exceptions, biases and global scales.
// The warp runs an instruction in about seven cycles and has under 2,000 for a box, so it finds its rows once a tile.
#pragma once

#include "cuda/experts/grouped/queue.cuh"

namespace wd::cuda {

// Ragged: whether a tensor may end inside a word.
template <class Codec, bool Ragged>
class TileMetadata {
 public:
  // A row outside the matrix repeats the nearest.
  __device__ __forceinline__ TileMetadata(const GroupedPhase& phase, int half, int expert, int first_row)
      : phase_(phase), half_(half), expert_(expert), first_row_(first_row) {
#pragma unroll
    for (int i = 0; i < kLaneRows && Codec::kScaled; ++i) {
      scales_[i] = offset_by(matrix_.scales.at(expert, 0), (row(i) + matrix_.row_offset) >> matrix_.block_rows_log2,
                             static_cast<int>(matrix_.scales.row_stride));
    }
  }

  __device__ __forceinline__ void copy(int box, uint32_t metadata) const {
    if (Codec::kScaled && (!Codec::kExceptions || box == 0)) copy_scales(metadata, box * kBoxColumns);
    if (Codec::kExceptions && box == 0) copy_exceptions(metadata);
    if (phase_.has_extras && box + 1 == phase_.boxes) copy_extras(metadata + phase_.metadata.extras);
  }

 private:
  static constexpr int kBoxColumns = loop_of<Codec>().box_columns();
  static constexpr int kHalfRows = loop_of<Codec>().tile_rows() / 2;
  static constexpr int kLaneRows = kHalfRows / kWarpSize;

  __device__ int row(int i) const { return min(max(first_row_ + lane_ + i * kWarpSize, 0), matrix_.rows - 1); }
  __device__ uint32_t place(uint32_t metadata, int i) const {
    return metadata + (half_ * kHalfRows + lane_ + i * kWarpSize) * phase_.metadata.pitch;
  }
  static __device__ int skew(const uint8_t* address) { return reinterpret_cast<uintptr_t>(address) % 4; }
  static __device__ const uint8_t* word_of(const uint8_t* address) {
    return reinterpret_cast<const uint8_t*>(reinterpret_cast<uintptr_t>(address) & ~uintptr_t{3});
  }

  // The aligned words that hold the box's scales.
  __device__ __forceinline__ void copy_scales(uint32_t metadata, int column) const {
    const int first = phase_.block_at(column);
    const int blocks = min(phase_.block_at(column + kBoxColumns - 1), phase_.last_block) + 1 - first;
    const int size = dtype_bytes(scale_dtype_of<Codec>(matrix_));
    int byte = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        const uint8_t* from = scales_[i] + uint32_t(first * size + byte);
        copy_word(place(metadata, i) + byte, word_of(from), byte - skew(from) < blocks * size,
                  phase_.scales_end[half_]);
      }
    } while ((byte += 4) < phase_.metadata.exceptions);

    const int octet_row = first_row_ + 8 * lane_;
    if (!Codec::kZeroPoints || 8 * lane_ >= kHalfRows || uint32_t(octet_row) >= uint32_t(matrix_.rows)) return;
    const uint32_t to = smem_address(metadata + phase_.metadata.zero_points) +
                        (half_ * kHalfRows / 8 + lane_) * phase_.metadata.zero_point_pitch;
    const uint8_t* from = matrix_.zero_points.at(expert_, octet_row / 8) + 4 * first;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) copy_4_async(to + 4 * block, from + 4 * block, true);
  }

  __device__ __forceinline__ void copy_exceptions(uint32_t metadata) const {
#pragma unroll
    for (int i = 0; i < 2 * kLaneRows; ++i) {
      copy_4_async(smem_address(place(metadata, i / 2) + phase_.metadata.exceptions + i % 2 * 4),
                   matrix_.exceptions.records.at(expert_, row(i / 2)) + i % 2 * 4, true);
    }
  }

  __device__ __forceinline__ void copy_extras(uint32_t metadata) const {
    if (matrix_.global_scales.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i)
        copy_4_async(smem_address(place(metadata, i)), matrix_.global_scales.at(expert_, 0), true);
    }
    if (matrix_.bias.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        const uint8_t* bias = offset_by(matrix_.bias.at(expert_, 0), row(i), static_cast<int>(matrix_.bias.row_stride));
        copy_word(place(metadata, i) + 4, word_of(bias), true, phase_.bias_end[half_]);
      }
    }
  }

  static __device__ __forceinline__ void copy_word(uint32_t to, const uint8_t* from, bool wanted, const uint8_t* end) {
    if (Ragged && wanted && from + 4 > end) {
#pragma unroll 1
      for (; from < end; ++from, ++to) smem<uint8_t>(to) = load_global(from);
    } else {
      copy_4_async(smem_address(to), from, wanted);
    }
  }

  const GroupedPhase& phase_;
  const int half_;
  const int expert_;
  const int first_row_;
  const int lane_ = fresh_lane_index();
  const Matrix& matrix_ = phase_.halves[half_];
  const uint8_t* scales_[kLaneRows];
};

}  // namespace wd::cuda
