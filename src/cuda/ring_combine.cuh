// y[token] is the sum of its pairs' weighted outputs, in slot order.
#pragma once

#include "cuda/ptx.cuh"
#include "moe/views.h"

namespace wd::cuda {

template <int Width>
struct alignas(4 * Width) Floats {
  float values[Width];
};

// Stores `Width` outputs of a token. outputs(pair) points at the pair's share of them, if counts(slot).
template <int Width, class Counts, class Outputs>
__device__ __forceinline__ void combine(const ExpertsStep& step, int token, int column, const Counts& counts,
                                        const Outputs& outputs) {
  constexpr int kInFlight = 8;
  Floats<Width> sum{};
#pragma unroll 1
  for (int first = 0; first < step.top_k; first += kInFlight) {
    Floats<Width> shares[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < step.top_k && counts(first + i))
        shares[i] = *reinterpret_cast<const Floats<Width>*>(outputs(token * step.top_k + first + i));
    }
#pragma unroll
    for (int i = 0; i < kInFlight * Width; ++i) sum.values[i % Width] += shares[i / Width].values[i % Width];
  }
  // This code runs once, so fetching it takes longer than a loop does.
#pragma unroll 1
  for (int i = 0; i < Width; ++i) {
    step.store_output(token, column + i, sum.values[0]);
#pragma unroll
    for (int j = 0; j + 1 < Width; ++j) sum.values[j] = sum.values[j + 1];
  }
}

// The whole grid adds up the workspace's pair outputs. Neighbouring warps are in different blocks.
template <class Counts>
__device__ __forceinline__ void combine_workspace(const ExpertsStep& step, const Counts& counts) {
  const uint32_t vectors = step.experts.hidden / 4;
  const uint32_t first = (threadIdx.x / kWarpSize * gridDim.x + blockIdx.x) * kWarpSize + lane_index();
#pragma unroll 1
  for (uint32_t item = first; item < step.tokens * vectors; item += gridDim.x * blockDim.x) {
    const int token = item / vectors;
    const int column = item % vectors * 4;
    combine<4>(
        step, token, column, [&](int slot) { return counts(token, slot); },
        [&](int pair) { return step.pair_outputs.row<float>(uint32_t(pair)) + column; });
  }
}

}  // namespace wd::cuda
