// Four-bit weights are widened out of order, and their inputs must follow. A strip's warpgroups would reorder them
// again for every strip, so it is done once: neurons are stored in that order, and x is copied into it as the kernel
// starts.
#pragma once

#include "cuda/experts/ring/plan.h"
#include "cuda/ptx/portable.cuh"
#include "format/widen.h"

namespace wd::cuda {

__device__ __forceinline__ uint4 in_four_bit_order(const uint4& octet) {
  const Bf16Pairs ordered = in_widened_order<Uint4Element>({{octet.x, octet.y, octet.z, octet.w}});
  return {ordered.pair[0], ordered.pair[1], ordered.pair[2], ordered.pair[3]};
}

// `thread` is one of `threads` that share the work.
__device__ __forceinline__ void reorder_x(const ExpertsStep& step, const RingPlan& plan, int thread, int threads) {
  constexpr int kInFlight = 4;
  const int octets = step.tokens * plan.x_octets.divisor;
  const auto at = [&](const Rows& rows, int octet) {
    return rows.row<uint4>(uint32_t(plan.x_octets.divide(octet))) + plan.x_octets.remainder(octet);
  };
#pragma unroll 1
  for (int first = thread; first < octets; first += kInFlight * threads) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      loaded[i] = load_vector_or_zeros(at(step.x, first + i * threads), first + i * threads < octets);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * threads < octets) *at(plan.scratch.ordered_x, first + i * threads) = in_four_bit_order(loaded[i]);
    }
  }
}

// A pair's inputs: its token's x, or its neurons.
template <int Bits>
__device__ __forceinline__ const uint16_t* inputs_of(const ExpertsStep& step, const RingPlan& plan, bool gate_up,
                                                     int pair) {
  const Rows& x = Bits == 4 ? plan.scratch.ordered_x : step.x;
  return gate_up ? x.row<uint16_t>(uint32_t(plan.top_k.divide(pair))) : step.neurons.row<uint16_t>(uint32_t(pair));
}

}  // namespace wd::cuda
