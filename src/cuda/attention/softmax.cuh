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

  // In memory, a head's sums are followed by its peak and its mass.
  static __device__ __forceinline__ Partial load(const float* head, int size, int index) {
    const float2 weights = *reinterpret_cast<const float2*>(head + size);
    return {*reinterpret_cast<const float4*>(head + index), weights.x, weights.y};
  }
  __device__ __forceinline__ void store(float* head, int size, int index) const {
    *reinterpret_cast<float4*>(head + index) = sums;
    if (index == 0) *reinterpret_cast<float2*>(head + size) = {peak, mass};
  }

  // Of the first `count` that lie side by side, up to Most.
  template <int Most>
  static __device__ __forceinline__ Partial merged(const float* first, int stride, int count, int size, int index) {
    Partial parts[Most];
    Partial total;
#pragma unroll
    for (int i = 0; i < Most; ++i) {
      if (i < count) parts[i] = load(first + i * stride, size, index);
    }
#pragma unroll
    for (const Partial& part : parts) total.peak = fmaxf(total.peak, part.peak);
#pragma unroll
    for (const Partial& part : parts) {
      const float weight = power_of_two(part.peak - total.peak);
      total.mass = fmaf(weight, part.mass, total.mass);
      total.sums = {fmaf(weight, part.sums.x, total.sums.x), fmaf(weight, part.sums.y, total.sums.y),
                    fmaf(weight, part.sums.z, total.sums.z), fmaf(weight, part.sums.w, total.sums.w)};
    }
    return total;
  }
};

// A thread's four values of y. Reads only what a call may read early.
class Result {
 public:
  __device__ __forceinline__ Result(const AttentionCall& call, int sequence, int head, int index)
      : sink_dtype_(call.attention.sinks.data == nullptr ? WD_F32 : call.attention.sinks.dtype),
        y_(pinned(reinterpret_cast<uint2*>(call.y.row<uint16_t>(sequence) + head * call.attention.head_size + index))) {
    const Rows& sinks = call.attention.sinks;
    if (sinks.data != nullptr) sink_ = request_real(sinks.at(0, head), sinks.dtype);
  }

  // `total` is over all keys.
  __device__ __forceinline__ void store(const Partial& total) const {
    const float share =
        __fdividef(1, total.mass + power_of_two(fmaf(decode_real(sink_, sink_dtype_), kLog2E, -total.peak)));
    const float4& sums = total.sums;
    *y_ = {pack_bf16(sums.x * share, sums.y * share), pack_bf16(sums.z * share, sums.w * share)};
  }

 private:
  wd_dtype sink_dtype_;
  uint2* y_;
  uint32_t sink_ = bits_of(-INFINITY);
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
};

}  // namespace wd::cuda
