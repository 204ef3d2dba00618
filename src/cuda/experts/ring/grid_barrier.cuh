// How the blocks of a cooperative launch wait for each other.
//
// grid_group::sync() would stop a whole block, the warps that feed the ring too. So this uses the word that the driver
// sets aside for that function, and leaves it as the function does: zero but for the top bit. The low bits count the
// blocks that have prepared the step, and that have stored each round's neurons. The last meeting's additions flip the
// top bit.
#pragma once

#include <cooperative_groups.h>

#include "cuda/experts/ring/plan.h"
#include "cuda/ptx/portable.cuh"
#include "cuda/ptx/tma.cuh"

namespace wd::cuda {

// One whole warp of each block calls each of these.
class GridMeeting {
 public:
  static __device__ __forceinline__ void announce_prepared() { announce(1); }
  static __device__ __forceinline__ void announce_neurons(int round) { announce(one_in(round)); }

  static __device__ __forceinline__ void wait_until_prepared(uint32_t blocks) {
    while (__any_sync(kAllLanes, (read() & kMostPreparingBlocks) != blocks)) {
    }
  }

  static __device__ __forceinline__ void wait_for_neurons(int round) {
    while (__any_sync(kAllLanes, (read() >> shift_of(round) & kMostRingBlocks) != gridDim.x)) {
    }
  }

  // Returns the count before.
  static __device__ __forceinline__ uint32_t claim(uint32_t* counter, uint32_t count) {
    uint32_t before = 0;
    if (elect_one())
      asm volatile("atom.add.relaxed.gpu.global.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(counter), "r"(count)
                   : "memory");
    return __reduce_or_sync(kAllLanes, before);
  }

  // Returns once every block has called it, having announced every round.
  static __device__ __forceinline__ void meet_last() {
    const uint32_t one = one_in(kRounds);
    const uint32_t share = blockIdx.x == 0 ? 0x80000000U - (gridDim.x - 1) * one : one;
    uint32_t before = 0;
    if (elect_one())
      asm volatile("atom.add.release.gpu.global.u32 %0, [%1], %2;" : "=r"(before) : "l"(word()), "r"(share) : "memory");
    before = __reduce_or_sync(kAllLanes, before);
    while (__any_sync(kAllLanes, (read() ^ before) >> 31 == 0)) {
    }
    if (blockIdx.x == 0 && elect_one())
      asm volatile("red.and.relaxed.gpu.global.b32 [%0], 0x80000000;" ::"l"(word()) : "memory");
  }

 private:
  static_assert((kRounds + 2) * kBlockCountBits <= 32);

  static __device__ int shift_of(int round) { return (round + 1) * kBlockCountBits - 1; }
  static __device__ uint32_t one_in(int round) { return 1U << shift_of(round); }
  static __device__ __forceinline__ void announce(uint32_t one) {
    if (elect_one()) asm volatile("red.add.release.gpu.global.u32 [%0], %1;" ::"l"(word()), "r"(one) : "memory");
  }
  static __device__ const uint32_t* word() { return &cooperative_groups::details::get_grid_workspace()->barrier; }
  static __device__ uint32_t read() {
    uint32_t value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word()) : "memory");
    return value;
  }
};

}  // namespace wd::cuda
