// RMSNorm's arithmetic, as its own kernel and that of the logits both do it.
#pragma once

#include "cuda/ptx/loads.cuh"
#include "format/quantize_octet.h"
#include "format/widen.h"
#include "ops/linear/views.h"

namespace wd::cuda {

// Eight neighbouring values, not yet rounded.
struct Floats8 {
  float at[kOctet];

  __device__ __forceinline__ static Floats8 of(const uint4& bf16) {
    return {{low_half(bf16.x), high_half(bf16.x), low_half(bf16.y), high_half(bf16.y), low_half(bf16.z),
             high_half(bf16.z), low_half(bf16.w), high_half(bf16.w)}};
  }
  [[nodiscard]] __device__ __forceinline__ Floats8 times(const uint4& gain) const {
    Floats8 products = of(gain);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) products.at[i] *= at[i];
    return products;
  }
  [[nodiscard]] __device__ __forceinline__ uint4 rounded(float factor = 1) const {
    const auto pair = [&](int i) { return pack_bf16(at[i] * factor, at[i + 1] * factor); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

__device__ __forceinline__ float norm_factor(const Input& input, float sum_of_squares) {
  return rsqrtf(__fadd_rn(__fdividef(sum_of_squares, static_cast<float>(input.width)), input.epsilon));
}

}  // namespace wd::cuda
