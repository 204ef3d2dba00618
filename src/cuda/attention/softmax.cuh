// Softmax in parts. Scores are in base 2.
#pragma once

#include "cuda/attention/plan.h"
#include "cuda/ptx/loads.cuh"
#include "format/quantize_octet.h"

namespace wd::cuda {

constexpr float kLog2E = 1.4426950408889634F;
constexpr float kNoScore = -3e38F;  // finite, so that a part with no keys gives no NaN

__device__ __forceinline__ float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// Four values of one head over some keys: the sums of 2^(score - peak) times each, and the mass of those weights.
struct Partial {
  float4 sums{};
  float peak = kNoScore;
  float mass = 0;

  __device__ __forceinline__ void add(const float4& more, float weight) {
    sums = {fmaf(weight, more.x, sums.x), fmaf(weight, more.y, sums.y), fmaf(weight, more.z, sums.z),
            fmaf(weight, more.w, sums.w)};
  }

  // For all keys, with the head's sink still to come.
  __device__ __forceinline__ void store_result(const AttentionCall& call, int sequence, int head, int index) const {
    const Rows& sinks = call.attention.sinks;
    const float sink = sinks.data == nullptr ? 0 : power_of_two(fmaf(sinks.load(0, head), kLog2E, -peak));
    const float share = 1 / (mass + sink);
    *reinterpret_cast<uint2*>(call.y.row<uint16_t>(sequence) + head * call.attention.head_size + index) = {
        pack_bf16(sums.x * share, sums.y * share), pack_bf16(sums.z * share, sums.w * share)};
  }
};

// One launch's sequences, and the workspace for their partial results: [sequence, head, split].
struct AttentionLaunch {
  AttentionCall call;
  AttentionPlan plan;
  int first_sequence;
  float* partials;

  [[nodiscard]] __device__ __forceinline__ float* partial(int sequence, int head, int split) const {
    const int index = ((sequence - first_sequence) * call.attention.heads + head) * plan.splits + split;
    return partials + index * partial_floats(call.attention.head_size);
  }
  __device__ __forceinline__ void prefetch_sink(int head) const {
    if (call.attention.sinks.data != nullptr) prefetch_line(call.attention.sinks.at(0, head));
  }
};

}  // namespace wd::cuda
