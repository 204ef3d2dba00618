// One warp's arithmetic on one stage: 16 rows of weights, as stored, times the inputs of up to 8 pairs.
//
// Quad q of the warp holds rows q and q + 8 and pair q. In each step of 32 columns, lane t of a quad takes octet t:
//
//                step 0                    step 1
//   row q      | t=0 | t=1 | t=2 | t=3 | t=0 | ...      two mma instructions a step
//
// A step never crosses a block of 32 or more columns, so scales multiply FP32 sums and nothing is rounded twice.
#pragma once

#include "cuda/experts/tile/stage_source.cuh"

namespace wd::cuda {

constexpr int kMmaPairs = 8;

template <class Codec>
class StageScales {
 public:
  using Shape = StageShape<Codec>;
  using Widener = Widen<typename Codec::Element>;

  __device__ __forceinline__ StageScales(const StoredScales<Codec>& stored, wd_dtype dtype) {
    if constexpr (Shape::kScalesSums) {
      if (dtype == WD_F32) {
        decode_factors(stored, WD_F32);
      } else if (dtype == WD_BF16) {
        decode_factors(stored, WD_BF16);
      } else if (dtype == WD_F16) {
        decode_factors(stored, WD_F16);
      } else {
        decode_factors(stored, WD_E8M0);
      }
    }
#pragma unroll
    for (int i = 0; i < Shape::kLaneSpans; ++i) {
      if constexpr (Shape::kScalesOperand) {
        operands_[i] = Widener::operands_with_scales(stored.scales[0][i] + (stored.scales[1][i] << 16));
      } else if constexpr (Codec::kZeroPoints) {
        const uint32_t bytes = stored.zero_points[0][i] + (stored.zero_points[1][i] << 16);
        operands_[i] = Widener::operands_with_zero_points(bytes >> 4 * stored.odd_row & 0x000f000fU);
      }
    }
  }

  __device__ __forceinline__ float factor(int half, int step) const {
    const int span = step * kStepColumns / Shape::kSpan;
    return __shfl_sync(kAllLanes, factors_[half][span / 4], span % 4, 4);
  }

  // One operand for each half of the tile.
  __device__ __forceinline__ uint32_t operands(int step) const {
    if constexpr (!Shape::kScalesOperand && !Codec::kZeroPoints) return Widener::kOperand;
    const int span = step * kStepColumns / Shape::kSpan;
    return __shfl_sync(kAllLanes, operands_[span / 4], span % 4 + lane_index() % 4 * 8 / Shape::kSpan, 4);
  }

 private:
  __device__ __forceinline__ void decode_factors(const StoredScales<Codec>& stored, wd_dtype dtype) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kLaneSpans; ++i)
      factors_[i % 2][i / 2] = decode_bits(stored.scales[i % 2][i / 2], dtype);
  }

  float factors_[2][Shape::kLaneSpans];
  uint32_t operands_[Shape::kLaneSpans];
};

// A quad's inputs: one pair's for a whole stage, or two pairs' for half of it. A quad without a pair keeps old values,
// which reach no stored sum.
template <class Codec>
struct StageInputs {
  using Shape = StageShape<Codec>;
  uint4 octets[Shape::kSteps] = {};

  static __device__ int lane_column() { return lane_index() % 4 * 8; }

  // `row` points at lane_column() of the pair's inputs.
  template <int Pairs>
  __device__ __forceinline__ void load(int pair, const uint16_t* row, int column, int columns) {
    constexpr int kSteps = Shape::kSteps / Pairs;
    const uint16_t* from = offset_by(row, column, sizeof *row);
    if (column >= 0 && column + kSteps * kStepColumns <= columns) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) octets[pair * kSteps + step] = load_vector(from + step * kStepColumns);
      return;
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t mine = column + lane_column() + step * kStepColumns;
      octets[pair * kSteps + step] = load_vector_or_zeros(from + step * kStepColumns, mine < uint32_t(columns));
    }
  }
};

// Where in a stage this lane reads its first step from.
template <class Codec>
__device__ __forceinline__ uint32_t reading_place() {
  using Shape = StageShape<Codec>;
  const int lane = lane_index();
  if (Shape::kPieceBytes != 16) return Shape::place(lane / 4, lane % 4 * Shape::kBits);
  return Shape::place(lane % 16, lane / 16 * Shape::kPieceBytes);
}

// The lane's octets of two steps, by step and half.
template <class Codec, int Words>
__device__ __forceinline__ void load_two_steps(uint32_t (&words)[2][2][Words], uint32_t first, int first_step) {
  using Shape = StageShape<Codec>;
  const auto at_piece = [&](int piece) {
    return (first ^ piece * Shape::kPieceBytes % 128) + piece * Shape::kPieceBytes / 128 * 128;
  };
  if constexpr (Words % 2 == 1) {
#pragma unroll
    for (int piece = 0; piece < 2 * Words; piece += 2) {
      uint32_t loaded[4];
      load_matrices(loaded, at_piece(first_step * Words + piece));
      for (int i = 0; i < 4; ++i) words[(piece + i / 2) / Words][i % 2][(piece + i / 2) % Words] = loaded[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      load_shared(words[i / 2][i % 2], at_piece(first_step + i / 2) + i % 2 * Shape::kHalfBytes);
  }
}

// Adds the steps that the inputs cover to each pair's sums, which have the mma's layout: (row q, column 2t), (row q,
// column 2t + 1), then the same for row q + 8. `first` is the stage's address plus reading_place().
template <class Codec, int FirstStep, int Pairs>
__device__ __forceinline__ void multiply_steps(float (&sums)[Pairs][4], uint32_t first,
                                               const StageScales<Codec>& scales, const StageInputs<Codec>& inputs) {
  using Shape = StageShape<Codec>;
  using Element = typename Codec::Element;
  constexpr int kSteps = Shape::kSteps / Pairs;
  NanWatch<Element> watches[2];
  uint32_t words[2][2][Widen<Element>::kWords];
  float span_sums[Pairs][4] = {};
#pragma unroll
  for (int step = FirstStep; step < FirstStep + kSteps; ++step) {
    if (step % 2 == 0) load_two_steps<Codec>(words, first, step);
    const uint32_t operands = scales.operands(step);
    Bf16Pairs weights[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weights[half] = Widen<Element>::octet(words[step % 2][half], doubled_half(operands, half));
      watches[half].look_at(words[step % 2][half]);
      if (step == FirstStep + kSteps - 1) watches[half].spoil(weights[half]);
    }
#pragma unroll
    for (int pair = 0; pair < Pairs; ++pair) {
      const uint4& octet = inputs.octets[pair * kSteps + step - FirstStep];
      const Bf16Pairs x = in_widened_order<Element>({{octet.x, octet.y, octet.z, octet.w}});
      float (&into)[4] = Shape::kScalesSums ? span_sums[pair] : sums[pair];
      mma(into, weights[0].pair[0], weights[1].pair[0], weights[0].pair[1], weights[1].pair[1], x.pair[0], x.pair[1]);
      mma(into, weights[0].pair[2], weights[1].pair[2], weights[0].pair[3], weights[1].pair[3], x.pair[2], x.pair[3]);
    }
    if (Shape::kScalesSums && (step + 1) * kStepColumns % Shape::kSpan == 0) {
      const float factors[2] = {scales.factor(0, step), scales.factor(1, step)};
#pragma unroll
      for (int i = 0; i < 4 * Pairs; ++i) {
        sums[i / 4][i % 4] = fmaf(span_sums[i / 4][i % 4], factors[i % 4 / 2], sums[i / 4][i % 4]);
        span_sums[i / 4][i % 4] = 0;
      }
    }
  }
  if constexpr (Shape::kScalesOperand && FirstStep + kSteps == Shape::kSteps) {
#pragma unroll
    for (int i = 0; i < 4 * Pairs; ++i) sums[i / 4][i % 4] = __fmul_rn(sums[i / 4][i % 4], Widen<Element>::kShrink);
  }
}

}  // namespace wd::cuda
