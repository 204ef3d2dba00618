// The loads and copies that only the dense projection and attention use. All are portable.
#pragma once

#include "cuda/ptx/portable.cuh"
#include "format/dtype.h"

namespace wd::cuda {

// From shared or global memory.
__device__ __forceinline__ uint4 load_generic_or_zeros(const void* address, bool inside) {
  uint4 v{};
  asm volatile("{ .reg .pred inside; setp.ne.u32 inside, %5, 0; @inside ld.v4.u32 {%0,%1,%2,%3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(address), "r"(static_cast<int>(inside)));
  return v;
}

// load_real() in two halves, so that a kernel can ask for a value long before it needs it.
__device__ __forceinline__ uint32_t request_real(const void* address, wd_dtype dtype) {
  return dtype == WD_F32 ? load_global(static_cast<const uint32_t*>(address))
                         : load_global(static_cast<const uint16_t*>(address));
}
__device__ __forceinline__ float decode_real(uint32_t bits, wd_dtype dtype) {
  return dtype == WD_F16 ? f16_to_float(bits) : float_from_bits(dtype == WD_F32 ? bits : bits << 16);
}

// With no cache policy, for what other blocks read too.
__device__ __forceinline__ void copy_16_async(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from));
}

__device__ __forceinline__ void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// load_matrices(), with each matrix of 16-bit values transposed.
__device__ __forceinline__ void load_transposed_matrices(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}

}  // namespace wd::cuda
