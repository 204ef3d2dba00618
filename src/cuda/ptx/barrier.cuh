// Barriers in shared memory, and what else warps with different roles need. Addresses of 32 bits are shared memory.
#pragma once

#include <cstdint>

namespace wd::cuda {

// All four warps of a warpgroup call the same one of these. Only sm_90a code moves registers.
template <int Registers>
__device__ __forceinline__ void shrink_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
#endif
}
template <int Registers>
__device__ __forceinline__ void grow_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
#endif
}

__device__ __forceinline__ void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives for this thread once its cp.async copies have landed.
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// The time limit makes a warp sleep, where it would otherwise poll and take issue slots from the others.
__device__ __forceinline__ void wait_for_phase(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
#if __CUDA_ARCH__ >= 900
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 100000; @!done bra again; }"
#else
      "again: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1; @!done nanosleep.u32 20; @!done bra again; }"
#endif
      ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// TMA and wgmma go through the async proxy, and only these order them with ordinary accesses.
__device__ __forceinline__ void fence_async_proxy_shared() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}
__device__ __forceinline__ void fence_async_proxy_global() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

__device__ __forceinline__ void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ void arrive_at_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace wd::cuda
