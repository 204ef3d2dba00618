// How the blocks of a cooperative launch wait for each other. grid_group::sync() would stop a whole block, the warps
// that feed the ring too, so they count arrivals in the workspace.
//
// The workspace may hold anything. So the first block clears the counts and then raises a flag, and no warp touches a
// count until it has seen that. A raised flag is 64 bits that no tensor holds, and flags are lowered as the launch
// ends.
#pragma once

#include "cuda/experts/ring/plan.h"
#include "cuda/ptx/portable.cuh"
#include "cuda/ptx/tma.cuh"

namespace wd::cuda {

// One whole warp of a block calls each of these.
class GridBarrier {
 public:
  __device__ explicit GridBarrier(const RingPlan& plan) : plan_(plan) {}

  // For each of the plan's preparing blocks, once its part of x is in order.
  __device__ __forceinline__ void announce_prepared() const {
    if (!elect_one()) return;
    if (blockIdx.x == 0) signals().arrivals = signals().claimed = 0;
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(signals().prepared + blockIdx.x), "l"(kRaised) : "memory");
  }

  __device__ __forceinline__ void wait_until_prepared() const {
#pragma unroll 1
    for (int first = 0; first < plan_.preparing_blocks; first += kWarpSize) {
      const uint64_t* flag = signals().prepared + min(first + int(fresh_lane_index()), plan_.preparing_blocks - 1);
      uint64_t value;
      do {
        asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
      } while (__any_sync(kAllLanes, value != kRaised));
    }
  }

  // Meetings 0 and 1 are for the rounds' neurons.
  __device__ __forceinline__ void arrive(int meeting) const {
    const uint32_t one = 1U << meeting * kBlockCountBits;
    if (elect_one())
      asm volatile("red.add.release.gpu.global.u32 [%0], %1;" ::"l"(&signals().arrivals), "r"(one) : "memory");
  }

  __device__ __forceinline__ void wait(int meeting) const {
    uint32_t value;
    do {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(&signals().arrivals) : "memory");
    } while (__any_sync(kAllLanes, (value >> meeting * kBlockCountBits & kMostRingBlocks) != gridDim.x));
  }

  // Returns the count before.
  __device__ __forceinline__ uint32_t claim_strips() const {
    uint32_t before = 0;
    if (elect_one()) {
      asm volatile("atom.add.relaxed.gpu.global.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(&signals().claimed), "r"(plan_.claim_strips)
                   : "memory");
    }
    return __reduce_or_sync(kAllLanes, before);
  }

  // Returns once every block has called it, after all of its warps are done with the other calls.
  __device__ __forceinline__ void sync_last() const {
    arrive(kRounds);
    wait(kRounds);
    if (blockIdx.x < plan_.preparing_blocks && elect_one()) signals().prepared[blockIdx.x] = 0;
  }

 private:
  static_assert((kRounds + 1) * kBlockCountBits <= 32);
  static constexpr uint64_t kRaised = 0xffa5c3d1'7f9e6b27;  // two signalling NaNs, which no arithmetic makes

  __device__ RingSignals& signals() const { return *plan_.scratch.signals; }

  const RingPlan& plan_;
};

}  // namespace wd::cuda
