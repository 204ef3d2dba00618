// FP8's scales do not go into BF16 weights exactly, and summing each span apart would take twice the registers. So a
// row's sums are kept in units of its current scale, and multiplied by the ratio of two scales between their spans.
#pragma once

#include "cuda/ptx/portable.cuh"
#include "format/widen.h"

namespace wd::cuda {

// A lane's two rows.
class RowUnits {
 public:
  __device__ float unit(int which) const { return units_[which]; }

  // Starts a span. The sums so far must be multiplied by the ratios.
  __device__ __forceinline__ void change(const float (&scales)[2], float (&ratios)[2]) {
    float units[2] = {scales[0], scales[1]};
    const auto usable = [&](int which) { return fabsf(units[which]) >= least_[which] && fabsf(units[which]) <= kMost; };
    has_rest_ = !__all_sync(kAllLanes, usable(0) & usable(1));
    if (has_rest_) rest_ = take_rest(units[0], 0) | take_rest(units[1], 1) << 16;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      ratios[which] = quotient(units_[which], units[which]);
      units_[which] = units[which];
      least_[which] = fmaxf(least_[which], fabsf(units[which]) * kLeastShare);
    }
  }

  // Multiplies the weights by what the units lack of the scales. Few spans need it.
  template <int Steps>
  __device__ __forceinline__ void apply_rest(Bf16Pairs (&weights)[Steps][2]) const {
    if (!has_rest_) return;
#pragma unroll
    for (int i = 0; i < 2 * Steps; ++i) {
      for (uint32_t& pair : weights[i / 2][i % 2].pair) pair = multiply_pairs(pair, doubled_half(rest_, i % 2));
    }
  }

 private:
  // A unit lies within these, and is at least that share of the row's largest so far, so that no sum overflows.
  static constexpr float kLeast = 0x1p-60F;
  static constexpr float kMost = 0x1p60F;
  static constexpr float kLeastShare = 0x1p-16F;

  static __device__ int exponent(float value) { return __float_as_uint(value) >> 23 & 255; }

  // Exact where the quotient is a float, such as 1.
  static __device__ __forceinline__ float quotient(float a, float b) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b));
    const float first = a * reciprocal;
    return fmaf(fmaf(-first, b, a), reciprocal, first);
  }

  // Makes a unit of any scale, and returns the rest: zero or a power of two, in BF16.
  __device__ __forceinline__ uint32_t take_rest(float& scale, int which) const {
    const int wanted = min(max(exponent(scale), exponent(least_[which])), 127 + 60);
    const int shift = min(wanted - exponent(scale), 126);
    const bool zero = scale == 0;
    scale = zero ? units_[which] : scale * __uint_as_float((127 + shift) << 23);
    return zero ? 0 : (127 - shift) << 7;
  }

  float units_[2] = {kLeast, kLeast};
  float least_[2] = {kLeast, kLeast};
  uint32_t rest_ = 0;  // of both rows
  bool has_rest_ = false;
};

}  // namespace wd::cuda
