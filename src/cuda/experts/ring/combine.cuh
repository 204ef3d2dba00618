// y[token] is the sum of its pairs' weighted outputs, in slot order.
#pragma once

#include "cuda/ptx/portable.cuh"
#include "ops/moe/views.h"

namespace wd::cuda {

// Stores four outputs of a token. A slot has a share of them if counts(token, slot).
template <class Counts>
__device__ __forceinline__ void combine(const ExpertsStep& step, const Rows& pair_outputs, int token, int column,
                                        const Counts& counts) {
  constexpr int kInFlight = 8;
  float4 sum{};
#pragma unroll 1
  for (int first = 0; first < step.top_k; first += kInFlight) {
    float4 shares[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float* outputs = pair_outputs.row<float>(uint32_t(token * step.top_k + first + i));
      if (first + i < step.top_k && counts(token, first + i))
        shares[i] = *reinterpret_cast<const float4*>(outputs + column);
    }
#pragma unroll
    for (const float4& share : shares) sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
  }
  // This code runs once, so fetching it takes longer than a loop does.
#pragma unroll 1
  for (int i = 0; i < 4; ++i, sum = {sum.y, sum.z, sum.w, 0}) step.store_output(token, column + i, sum.x);
}

// Eight lanes have read a line of each of the token's pairs, which nothing reads again. Writing those back to memory
// would slow whatever runs next.
__device__ __forceinline__ void discard_outputs(const ExpertsStep& step, const Rows& pair_outputs, int token,
                                                int column) {
  if (reinterpret_cast<uintptr_t>(pair_outputs.data) % 128 != 0) return;
  __syncwarp(0xffU << (lane_index() & -8));
#pragma unroll 1
  for (int slot = lane_index() % 8; slot < step.top_k; slot += 8)
    discard_line(pair_outputs.row<float>(uint32_t(token * step.top_k + slot)) + (column & -32));
}

// The whole grid adds up the workspace's pair outputs. Neighbouring warps are in different blocks.
template <class Counts>
__device__ __forceinline__ void combine_workspace(const ExpertsStep& step, const Rows& pair_outputs,
                                                  const Counts& counts) {
  const uint32_t vectors = step.experts.hidden / 4;
  const uint32_t first = (threadIdx.x / kWarpSize * gridDim.x + blockIdx.x) * kWarpSize + lane_index();
#pragma unroll 1
  for (uint32_t item = first; item < step.tokens * vectors; item += gridDim.x * blockDim.x) {
    combine(step, pair_outputs, item / vectors, item % vectors * 4, counts);
    discard_outputs(step, pair_outputs, item / vectors, item % vectors * 4);
  }
}

}  // namespace wd::cuda
