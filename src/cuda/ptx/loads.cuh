// Loads and stores for kernels whose time is mostly the few instructions after their wait. All are portable.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/ptx/portable.cuh"
#include "format/dtype.h"

namespace wd::cuda {

// Makes the compiler work a value out here, before a wait, and not where it is used.
template <class T>
__device__ __forceinline__ T* pinned(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}
__device__ __forceinline__ int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
__device__ __forceinline__ uint32_t pinned(uint32_t value) { return pinned(static_cast<int>(value)); }
__device__ __forceinline__ float pinned(float value) {
  asm volatile("" : "+f"(value));
  return value;
}
__device__ __forceinline__ uint4 pinned(const uint4& v) { return {pinned(v.x), pinned(v.y), pinned(v.z), pinned(v.w)}; }

// store_float(), by the conversion instructions and with no branch.
__device__ __forceinline__ void store_real(void* address, wd_dtype dtype, float value, bool wanted) {
  const uint16_t narrow =
      dtype == WD_BF16 ? __bfloat16_as_ushort(__float2bfloat16(value)) : __half_as_ushort(__float2half(value));
  store_global(address, __float_as_uint(value), wanted && dtype == WD_F32);
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; @wanted st.global.u16 [%0], %1; }" ::"l"(address),
               "h"(narrow), "r"(int{wanted && dtype != WD_F32}));
}

// load_real() in two halves, so that a kernel can ask for a value long before it needs it.
__device__ __forceinline__ uint32_t request_real(const void* address, wd_dtype dtype) {
  return dtype == WD_F32 ? load_global(static_cast<const uint32_t*>(address))
                         : load_global(static_cast<const uint16_t*>(address));
}
__device__ __forceinline__ float decode_real(uint32_t bits, wd_dtype dtype) {
  return dtype == WD_F16 ? f16_to_float(bits) : float_from_bits(dtype == WD_F32 ? bits : bits << 16);
}

__device__ __forceinline__ void prefetch_line_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// load_matrices(), with each matrix of 16-bit values transposed.
__device__ __forceinline__ void load_transposed_matrices(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}

}  // namespace wd::cuda
