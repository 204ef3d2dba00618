// RMSNorm's arithmetic, as its own kernel and that of the logits both do it.
#pragma once

#include "cuda/ptx/loads.cuh"
#include "format/quantize_octet.h"
#include "format/widen.h"
#include "ops/linear/views.h"

namespace wd::cuda {

template <class Function>
__device__ __forceinline__ uint4 each_pair(const uint4& left, const uint4& right, const Function& function) {
  return {function(left.x, right.x), function(left.y, right.y), function(left.z, right.z), function(left.w, right.w)};
}

__device__ __forceinline__ uint4 gained_octet(const uint4& sum, const uint4& gain) {
  return each_pair(sum, gain, [](uint32_t left, uint32_t right) { return multiply_pairs(left, right); });
}

__device__ __forceinline__ float norm_factor(const Input& input, float sum_of_squares) {
  return rsqrtf(__fadd_rn(__fdividef(sum_of_squares, static_cast<float>(input.width)), input.epsilon));
}

__device__ __forceinline__ uint4 scaled_octet(const uint4& gained, float factor) {
  return each_pair(gained, gained, [&](uint32_t pair, uint32_t) {
    return pack_bf16(low_half(pair) * factor, high_half(pair) * factor);
  });
}

}  // namespace wd::cuda
