// The kernels' inline PTX. What needs sm_90 does nothing on the portable path.
#pragma once

#include <cstdint>

namespace wd::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffU;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }

// The compiler would keep all that follows from an index in registers for the whole kernel, unless it is read afresh.
__device__ __forceinline__ uint32_t fresh_lane_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(index));
  return index;
}
__device__ __forceinline__ uint32_t fresh_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Keeps a lane's constant in a register. The compiler would otherwise work it out again in every stage.
__device__ __forceinline__ int kept(int value) { return __shfl_sync(kAllLanes, value, lane_index()); }

// base + index * size, in one instruction.
template <class T>
__device__ __forceinline__ const T* offset_by(const T* base, int index, int size) {
  const T* result;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(result) : "r"(index), "r"(size), "l"(base));
  return result;
}

// The shuffle tells the compiler that the result is the same in every lane.
__device__ __forceinline__ int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// The sum over this lane and those below it.
__device__ __forceinline__ int warp_running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

// Returns the count before. Unlike for an addition, the compiler adds no code to merge the lanes' requests.
__device__ __forceinline__ int increment_shared(int* counter) {
  return atomicInc(reinterpret_cast<unsigned*>(counter), 0x7fffffffU);
}

// Returns once the kernels before this one have finished and their writes can be seen.
__device__ __forceinline__ void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Ends each block of a kernel that ran beside the one before it, so that the next kernel's wait covers both.
__device__ __forceinline__ void outlast_earlier_kernels() {
  wait_for_earlier_kernels();
  __threadfence();
}

// Lets the next kernel start. A call's last kernel calls it only after waiting, so for the next call whatever came two
// kernels back is always finished.
__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Leaves the value as it is unless wanted.
__device__ __forceinline__ void load_global_if(bool wanted, uint32_t& value, const uint32_t* address) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted ld.global.u32 %0, [%1]; }"
               : "+r"(value)
               : "l"(address), "r"(int{wanted}));
}

// Whoever then reads the count with load_acquired() sees all that this thread had written or seen.
__device__ __forceinline__ void count_released(uint32_t* count, uint32_t addend, bool wanted) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %1, 0; @wanted red.add.release.gpu.global.u32 [%0], %2; }" ::"l"(count),
      "r"(int{wanted}), "r"(addend)
      : "memory");
}
__device__ __forceinline__ uint32_t load_acquired(const uint32_t* count) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

// A coherent load: unlike ld.global.nc, it cannot move above the wait.
__device__ __forceinline__ uint4 load_vector(const void* address) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address));
  return v;
}

__device__ __forceinline__ uint4 load_vector_or_zeros(const void* address, bool inside) {
  uint4 v{};
  asm volatile("{ .reg .pred inside; setp.ne.u32 inside, %5, 0; @inside ld.global.v4.u32 {%0,%1,%2,%3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(address), "r"(static_cast<int>(inside)));
  return v;
}

// The result is a whole register, so that nothing touches it, and so waits for it, until it is used.
template <class T>
__device__ __forceinline__ uint32_t load_global(const T* address) {
  uint32_t value;
  if constexpr (sizeof(T) == 4) asm volatile("ld.global.u32 %0, [%1];" : "=r"(value) : "l"(address));
  if constexpr (sizeof(T) == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(value) : "l"(address));
  if constexpr (sizeof(T) == 1) asm volatile("ld.global.u8 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

__device__ __forceinline__ void store_global(const void* address, uint32_t value, bool wanted) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted st.global.u32 [%0], %1; }" ::"l"(address),
               "r"(value), "r"(int{wanted}));
}
__device__ __forceinline__ void store_global(const void* address, float2 value, bool wanted) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %3, 0; @wanted st.global.v2.f32 [%0], {%1, %2}; }" ::"l"(address),
      "f"(value.x), "f"(value.y), "r"(int{wanted}));
}
// L2 gives these lines up last.
__device__ __forceinline__ void store_to_keep(const void* address, float2 value, bool wanted) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %3, 0; @wanted st.global.L2::cache_hint.v2.f32 [%0], {%1, %2}, %4; }" ::
          "l"(address),
      "f"(value.x), "f"(value.y), "r"(int{wanted}), "l"(policy));
}

__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// The address and the size are multiples of 16.
__device__ __forceinline__ void prefetch_to_l2([[maybe_unused]] const void* address, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Leaves 128 aligned bytes undefined, so that L2 need not write them back.
__device__ __forceinline__ void discard_line(const void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

// Weights are read once, so they should not push anything else out of L2. This is worth 10 to 20% of the bandwidth.
__device__ __forceinline__ uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// These copies write zeros, and read nothing, unless `inside`.
__device__ __forceinline__ void copy_16_async(uint32_t to, const void* from, bool inside, uint64_t policy) {
  asm volatile(
      "{ .reg .pred outside; setp.eq.u32 outside, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, outside, %3; }" ::"r"(to),
      "l"(from), "r"(static_cast<int>(inside)), "l"(policy));
}

__device__ __forceinline__ void copy_16_async(uint32_t to, const void* from, bool inside) {
  asm volatile(
      "{ .reg .pred outside; setp.eq.u32 outside, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, outside; }" ::"r"(
          to),
      "l"(from), "r"(static_cast<int>(inside)));
}

// L2 fetches the whole line, for a row whose next bytes are wanted soon.
__device__ __forceinline__ void copy_line_async(uint32_t to, const void* from, bool inside, uint64_t policy) {
  asm volatile(
      "{ .reg .pred outside; setp.eq.u32 outside, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, outside, %3; }" ::"r"(to),
      "l"(from), "r"(static_cast<int>(inside)), "l"(policy));
}

__device__ __forceinline__ void copy_4_async(uint32_t to, const void* from, bool inside) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(inside ? 4 : 0));
}

// Does nothing at all unless `wanted`.
__device__ __forceinline__ void copy_word_if(uint32_t to, const void* from, bool wanted) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(to),
      "l"(from), "r"(int{wanted}));
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

__device__ __forceinline__ void load_shared(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}

__device__ __forceinline__ void load_shared(uint32_t (&words)[2], uint32_t address) {
  asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(address));
}

// Four 8x4 matrices of words: lanes 8m to 8m + 7 point at the rows of matrix m, and lane l gets word l of each.
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}

__device__ __forceinline__ uint64_t evict_normal_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Two 8x4 matrices of words, as load_matrices() has four.
__device__ __forceinline__ void load_matrices(uint32_t (&words)[2], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(words[0]), "=r"(words[1])
               : "r"(address));
}

// An 8x8 matrix of 16-bit values, of which quad q holds row q.
__device__ __forceinline__ uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

__device__ __forceinline__ uint32_t round_to_bf16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// sums[16x8] += a[16x16] * b[16x8], in BF16 with FP32 accumulation.
__device__ __forceinline__ void mma(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                                    uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

}  // namespace wd::cuda
