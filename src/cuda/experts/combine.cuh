// y[token] is the sum of its pairs' weighted outputs, F32 [pairs, H], in slot order.
#pragma once

#include "cuda/ptx/portable.cuh"
#include "ops/moe/views.h"

namespace wd::cuda {

// Four outputs of a token. A slot has a share of them if counts(token, slot).
template <class Counts>
__device__ __forceinline__ float4 sum_pair_outputs(const Rows& pair_outputs, int top_k, int token, int column,
                                                   const Counts& counts) {
  constexpr int kInFlight = 8;
  float4 sum{};
#pragma unroll 1
  for (int first = 0; first < top_k; first += kInFlight) {
    float4 shares[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float* outputs = pair_outputs.row<float>(uint32_t(token * top_k + first + i));
      if (first + i < top_k && counts(token, first + i)) shares[i] = *reinterpret_cast<const float4*>(outputs + column);
    }
#pragma unroll
    for (const float4& share : shares) sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
  }
  return sum;
}

// Eight lanes have read a line of each of the token's pairs, which nothing reads again. Writing those back to memory
// would slow whatever runs next. H is a multiple of 32.
__device__ __forceinline__ void discard_pair_outputs(const Rows& pair_outputs, int top_k, int token, int column) {
  if (reinterpret_cast<uintptr_t>(pair_outputs.data) % 128 != 0) return;
  __syncwarp(0xffU << (lane_index() & -8));
#pragma unroll 1
  for (int slot = lane_index() % 8; slot < top_k; slot += 8)
    discard_line(pair_outputs.row<float>(uint32_t(token * top_k + slot)) + (column & -32));
}

}  // namespace wd::cuda
