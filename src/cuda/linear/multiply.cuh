// One warp's share of a dense tile: the experts' stages and widening, against up to four mma columns of 8 tokens.
#pragma once

#include "cuda/experts/tile/stage.cuh"
#include "cuda/linear/plan.h"
#include "cuda/ptx/loads.cuh"
#include "format/quantize_octet.h"

namespace wd::cuda {

// The gained sums of a block's tokens.
struct GroupInputs {
  const uint8_t* data;
  int64_t stride;
  int tokens;
  int width;

  [[nodiscard]] __device__ __forceinline__ const uint16_t* row(int token) const {
    return reinterpret_cast<const uint16_t*>(data + token * stride);
  }
};

template <class Codec, int TokenTiles>
class WarpProduct {
 public:
  // Packed BF16 has one scale a row, which is left to the epilogue.
  static constexpr bool kStageScales = Codec::kScaled && !Codec::kExceptions;
  using Sums = float[TokenTiles][4];  // in the mma's layout

  __device__ __forceinline__ WarpProduct(const LinearPlan& plan, const Matrix& low, const Matrix& high, uint32_t shared)
      : plan_(plan), source_(low, high), buffers_(shared + warp_index() * plan.depth * kStageBytes) {}

  // Asks for as many stages as the warp holds.
  __device__ __forceinline__ void request(const Tile& tile) {
    source_.aim(tile);
    const int first = warp_index();
    load_scales(stored_[0], first);
    load_scales(stored_[1], first + plan_.summing_warps);
#pragma unroll 1
    for (int slot = 0; slot < plan_.depth; ++slot) copy(slot, first + slot * plan_.summing_warps);
  }

  __device__ __forceinline__ void multiply(Sums& sums, const GroupInputs& inputs, wd_dtype scale_dtype) {
    int slot = 0;
#pragma unroll 1
    for (int stage = warp_index(); stage < plan_.stages; stage += plan_.summing_warps) {
      multiply_stage(sums, buffers_ + slot * kStageBytes + reading_place<Codec>(), inputs, stage, scale_dtype);
      __syncwarp();
      copy(slot, stage + plan_.depth * plan_.summing_warps);
      stored_[0] = stored_[1];
      load_scales(stored_[1], stage + 2 * plan_.summing_warps);
      slot = slot + 1 == plan_.depth ? 0 : slot + 1;
    }
    if constexpr (Shape::kScalesOperand) {
#pragma unroll
      for (int i = 0; i < 4 * TokenTiles; ++i)
        sums[i / 4][i % 4] = __fmul_rn(sums[i / 4][i % 4], Widen<Element>::kShrink);
    }
  }

 private:
  using Shape = StageShape<Codec>;
  using Element = typename Codec::Element;
  static constexpr int kStageBytes = 2 * Shape::kHalfBytes;
  static constexpr bool kSpanSums = kStageScales && Shape::kScalesSums;
  static constexpr int kBatchSteps = TokenTiles == 1 ? 4 : 2;  // whose inputs are asked for at once

  __device__ __forceinline__ void copy(int slot, int stage) const {
    if (stage < plan_.stages) source_.copy(buffers_ + slot * kStageBytes, stage * Shape::kColumns, plan_.wide);
    commit_copies();
  }

  __device__ __forceinline__ void load_scales(StoredScales<Codec>& stored, int stage) const {
    if (kStageScales && stage < plan_.stages) source_.load_scales(stored, stage * Shape::kColumns);
  }

  __device__ __forceinline__ void wait_for_oldest_stage() const {
    static_assert(kMostLinearDepth == 4);
    if (plan_.depth == 1) wait_for_copies<0>();
    if (plan_.depth == 2) wait_for_copies<1>();
    if (plan_.depth == 3) wait_for_copies<2>();
    wait_for_copies<3>();
    __syncwarp();
  }

  __device__ __forceinline__ void multiply_stage(Sums& sums, uint32_t first, const GroupInputs& inputs, int stage,
                                                 wd_dtype scale_dtype) const {
    const StageScales<Codec> scales(stored_[0], scale_dtype);
    const int column = stage * Shape::kColumns + lane_index() % 4 * kOctet;
    NanWatch<Element> watches[2];
    uint32_t words[2][2][Widen<Element>::kWords];
    uint4 octets[kBatchSteps][TokenTiles];
    Sums span_sums = {};
#pragma unroll
    for (int step = 0; step < Shape::kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kBatchSteps * TokenTiles && step % kBatchSteps == 0; ++i) {
        const int token = i / kBatchSteps * kFewTokens + lane_index() / 4;
        const int ahead = (step + i % kBatchSteps) * kStepColumns;
        octets[i % kBatchSteps][i / kBatchSteps] = load_generic_or_zeros(
            inputs.row(token) + column + ahead, token < inputs.tokens && column + ahead < inputs.width);
      }
      if (step == 0) wait_for_oldest_stage();
      if (step % 2 == 0) load_two_steps<Codec>(words, first, step);
      const uint32_t operands = scales.operands(step);
      Bf16Pairs rows[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        rows[half] = Widen<Element>::octet(words[step % 2][half], doubled_half(operands, half));
        watches[half].look_at(words[step % 2][half]);
        if (step == Shape::kSteps - 1) watches[half].spoil(rows[half]);
      }
#pragma unroll
      for (int tile = 0; tile < TokenTiles; ++tile) {
        const uint4& octet = octets[step % kBatchSteps][tile];
        const Bf16Pairs x = in_widened_order<Element>({{octet.x, octet.y, octet.z, octet.w}});
        float (&into)[4] = kSpanSums ? span_sums[tile] : sums[tile];
        mma(into, rows[0].pair[0], rows[1].pair[0], rows[0].pair[1], rows[1].pair[1], x.pair[0], x.pair[1]);
        mma(into, rows[0].pair[2], rows[1].pair[2], rows[0].pair[3], rows[1].pair[3], x.pair[2], x.pair[3]);
      }
      if (kSpanSums && (step + 1) * kStepColumns % Shape::kSpan == 0) {
        const float factors[2] = {scales.factor(0, step), scales.factor(1, step)};
#pragma unroll
        for (int i = 0; i < 4 * TokenTiles; ++i) {
          sums[i / 4][i % 4] = fmaf(span_sums[i / 4][i % 4], factors[i % 4 / 2], sums[i / 4][i % 4]);
          span_sums[i / 4][i % 4] = 0;
        }
      }
    }
  }

  const LinearPlan& plan_;
  StageSource<Codec, false> source_;
  uint32_t buffers_;
  StoredScales<Codec> stored_[2]{};
};

}  // namespace wd::cuda
