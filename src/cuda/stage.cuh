// One warp's work on one stage: 16 rows of weights, as stored, times the inputs of up to 8 pairs.
//
// Quad q of the warp holds rows q and q + 8 and pair q. In each step of 32 columns, lane t of a quad takes octet t:
//
//                step 0                    step 1
//   row q      | t=0 | t=1 | t=2 | t=3 | t=0 | ...      two mma instructions a step
//
// A step never crosses a block of 32 or more columns, so scales multiply FP32 sums and nothing is rounded twice.
#pragma once

#include "cuda/ptx.cuh"
#include "format/matrix.h"
#include "format/widen.h"
#include "moe/tile_plan.h"

namespace wd::cuda {

constexpr int kStepColumns = 32;
constexpr int kMmaPairs = 8;

// Eight rows of a tile. Only the first `rows` are read, and that may be none.
struct HalfTile {
  const Matrix& matrix;
  int expert;
  int first_row;
  int rows;
};

template <class Codec>
struct StageShape {
  using Element = typename Codec::Element;
  static constexpr int kBits = Element::kBits;
  static constexpr int kColumns = stage_columns(kBits);
  static constexpr int kSteps = kColumns / kStepColumns;
  static constexpr int kStepBytes = kStepColumns * kBits / 8;
  static constexpr int kRowBytes = kSteps * kStepBytes;
  static constexpr int kHalfBytes = 8 * kRowBytes;

  // Rows are stored with their steps shuffled, so that a step of neighbouring rows falls in different banks.
  static __device__ uint32_t place(int row, int byte) { return row * kRowBytes + (byte ^ (row * kStepBytes % 128)); }
};

// Starts copying a half tile's stage to shared memory. Columns outside the matrix become zeros.
template <class Codec>
__device__ __forceinline__ void copy_half(uint32_t to, const HalfTile& half, int column, bool wide, uint64_t policy) {
  using Shape = StageShape<Codec>;
  const Plane& weights = half.matrix.weights;
  const uint32_t row_bytes = half.matrix.columns * Shape::kBits / 8;
  const int first_byte = column / 8 * Shape::kBits;
  if (wide) {
    constexpr int kLanesPerRow = Shape::kRowBytes / 16;
    constexpr int kRowsPerCopy = kWarpSize / kLanesPerRow;
    const int row = lane_index() / kLanesPerRow;
    const int byte = lane_index() % kLanesPerRow * 16;
    const int rows = uint32_t(first_byte + byte) < row_bytes ? half.rows - row : 0;
    const uint8_t* from = weights.at(half.expert, half.first_row + row) + (first_byte + byte);
#pragma unroll
    for (int i = 0; i < 8; i += kRowsPerCopy) {
      copy_16_async(to + Shape::place(row + i, byte), from, i < rows, policy);
      from += kRowsPerCopy * weights.row_stride;
    }
    return;
  }
#pragma unroll 1
  for (int index = lane_index() * 4; index < Shape::kHalfBytes; index += kWarpSize * 4) {
    const int row = index / Shape::kRowBytes;
    const int byte = index % Shape::kRowBytes;
    const bool inside = row < half.rows && uint32_t(first_byte + byte) < row_bytes;
    const uint8_t* from = inside ? weights.at(half.expert, half.first_row + row) + (first_byte + byte) : weights.data;
    copy_4_async(to + Shape::place(row, byte), from, inside);
  }
}

// A row's scales for one stage, dealt out over the lanes of its quad: lane t holds spans t, t + 4, and so on.
template <class Codec>
struct ScaleShape {
  static constexpr int kSpan = Codec::kScaled ? Codec::kSpan : StageShape<Codec>::kColumns;
  static constexpr int kPerLane = Codec::kScaled ? ceil_div(StageShape<Codec>::kColumns / kSpan, 4) : 0;
  static constexpr int kStorage = kPerLane > 0 ? kPerLane : 1;
  static constexpr bool kInOperand = kSpan < kStepColumns;  // too fine for the sums
  static constexpr bool kInSums = Codec::kScaled && !kInOperand;
  static constexpr bool kHasOperands = kInOperand || Codec::kZeroPoints;
};

template <class Codec>
struct StoredScales {
  using Shape = ScaleShape<Codec>;
  uint32_t scales[Shape::kStorage] = {};
  uint32_t zero_points[Shape::kStorage] = {};  // a byte, in which the row's nibble is still to be picked
  int zero_point_shift = 0;

  // Rows and columns outside the matrix take the nearest scale: their weights and inputs are zeros.
  __device__ __forceinline__ void load(const HalfTile& half, int column) {
    if constexpr (Codec::kScaled) {
      const Matrix& matrix = half.matrix;
      const int row = min(half.first_row + lane_index() / 4, matrix.rows - 1);
      const uint8_t* scale_row = matrix.scale_row(half.expert, row);
      uint32_t blocks[Shape::kStorage];
#pragma unroll
      for (int i = 0; i < Shape::kPerLane; ++i) {
        blocks[i] = matrix.block_column(min(column + (lane_index() % 4 + 4 * i) * Shape::kSpan, matrix.columns - 1));
      }
      const int bytes = dtype_bytes(scale_dtype_of<Codec>(matrix));
      if (bytes == 4) {
        gather(reinterpret_cast<const uint32_t*>(scale_row), blocks);
      } else if (bytes == 2) {
        gather(reinterpret_cast<const uint16_t*>(scale_row), blocks);
      } else {
        gather(scale_row, blocks);
      }
      if constexpr (Codec::kZeroPoints) {
        const uint8_t* words = matrix.zero_points.at(half.expert, row / 8) + row % 8 / 2;
        for (int i = 0; i < Shape::kPerLane; ++i) zero_points[i] = words[4 * blocks[i]];
        zero_point_shift = row % 2 * 4;
      }
    }
  }

  template <class T>
  __device__ __forceinline__ void gather(const T* row, const uint32_t (&blocks)[Shape::kStorage]) {
#pragma unroll
    for (int i = 0; i < Shape::kPerLane; ++i) scales[i] = row[blocks[i]];
  }
};

template <class Codec>
struct RowScales {
  using Shape = ScaleShape<Codec>;
  using Widener = Widen<typename Codec::Element>;
  float factors[Shape::kStorage];
  uint32_t operands[Shape::kStorage];

  __device__ __forceinline__ void decode(const StoredScales<Codec>& stored, wd_dtype dtype) {
#pragma unroll
    for (int i = 0; i < Shape::kPerLane; ++i) {
      if constexpr (Shape::kInOperand) {
        operands[i] = Widener::operand_with_scale(stored.scales[i]);
      } else {
        factors[i] = decode_bits(stored.scales[i], dtype);
      }
      if constexpr (Codec::kZeroPoints) {
        operands[i] = Widener::operand_with_zero_point(stored.zero_points[i] >> stored.zero_point_shift & 15);
      }
    }
  }

  __device__ __forceinline__ float factor(int step) const {
    const int span = step * kStepColumns / Shape::kSpan;
    return __shfl_sync(kAllLanes, factors[span / 4], span % 4, 4);
  }

  __device__ __forceinline__ uint32_t operand(int step) const {
    if constexpr (!Shape::kHasOperands) return Widener::kOperand;
    const int span = step * kStepColumns / Shape::kSpan;
    return __shfl_sync(kAllLanes, operands[span / 4], span % 4 + lane_index() % 4 * 8 / Shape::kSpan, 4);
  }
};

// One pair's inputs for a stage, held by a quad. A quad without a pair keeps old values, which reach no stored sum.
template <class Codec>
struct StageInputs {
  using Shape = StageShape<Codec>;
  uint4 octets[Shape::kSteps] = {};

  __device__ __forceinline__ void load(const uint16_t* row, int column, int columns) {
    const int mine = column + lane_index() % 4 * 8;
    if (column >= 0 && column + Shape::kColumns <= columns) {
#pragma unroll
      for (int step = 0; step < Shape::kSteps; ++step) octets[step] = load_vector(row + mine + step * kStepColumns);
      return;
    }
#pragma unroll
    for (int step = 0; step < Shape::kSteps; ++step) {
      octets[step] = {};
      if (uint32_t(mine + step * kStepColumns) < uint32_t(columns)) {
        octets[step] = load_vector(row + mine + step * kStepColumns);
      }
    }
  }
};

// Leaves the mma's layout in `sums`: (row q, pair 2t), (row q, pair 2t + 1), then the same for row q + 8.
template <class Codec>
__device__ __forceinline__ void multiply_stage(float (&sums)[4], uint32_t stage, const RowScales<Codec> (&scales)[2],
                                               const StageInputs<Codec>& inputs) {
  using Shape = StageShape<Codec>;
  using Scales = ScaleShape<Codec>;
  using Element = typename Codec::Element;
  NanWatch<Element> watches[2];
  float span_sums[4] = {};
  for (float& sum : sums) sum = 0;
  const uint32_t first = stage + Shape::place(lane_index() / 4, lane_index() % 4 * Shape::kBits);
#pragma unroll
  for (int step = 0; step < Shape::kSteps; ++step) {
    const int byte = step * Shape::kStepBytes;
    Bf16Pairs weights[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[Widen<Element>::kWords];
      load_shared(words, (first ^ byte % 128) + byte / 128 * 128 + half * Shape::kHalfBytes);
      weights[half] = Widen<Element>::octet(words, scales[half].operand(step));
      watches[half].look_at(words);
      if (step == Shape::kSteps - 1) watches[half].spoil(weights[half]);
    }
    const uint4& octet = inputs.octets[step];
    const Bf16Pairs x = in_widened_order<Element>({{octet.x, octet.y, octet.z, octet.w}});
    float (&into)[4] = Scales::kInSums ? span_sums : sums;
    mma(into, weights[0].pair[0], weights[1].pair[0], weights[0].pair[1], weights[1].pair[1], x.pair[0], x.pair[1]);
    mma(into, weights[0].pair[2], weights[1].pair[2], weights[0].pair[3], weights[1].pair[3], x.pair[2], x.pair[3]);
    if (Scales::kInSums && (step + 1) * kStepColumns % Scales::kSpan == 0) {
      const float factors[2] = {scales[0].factor(step), scales[1].factor(step)};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[i] = fmaf(span_sums[i], factors[i / 2], sums[i]);
        span_sums[i] = 0;
      }
    }
  }
  if constexpr (Scales::kInOperand) {
    for (float& sum : sums) sum = __fmul_rn(sum, Widen<Element>::kShrink);
  }
}

}  // namespace wd::cuda
