// Small floating-point types as bit patterns, and integer helpers. The same code runs on the host and the GPU.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define WD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define WD_HOST_DEVICE inline
#endif

namespace wd {

template <class T>
WD_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
WD_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

WD_HOST_DEVICE float float_from_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
#endif
}

WD_HOST_DEVICE uint32_t bits_of(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
#endif
}

constexpr uint32_t kFloatNanBits = 0x7fc00000U;
constexpr uint32_t kFloatInfinityBits = 0x7f800000U;

WD_HOST_DEVICE float bf16_to_float(uint16_t code) { return float_from_bits(uint32_t{code} << 16); }

// Rounds to nearest, ties to even.
WD_HOST_DEVICE uint16_t float_to_bf16(float value) {
  const uint32_t bits = bits_of(value);
  if ((bits & 0x7fffffffU) > kFloatInfinityBits) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

WD_HOST_DEVICE float f16_to_float(uint16_t code) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
  return value;
#else
  const uint32_t sign = (code & 0x8000U) << 16;
  const uint32_t magnitude = code & 0x7fffU;
  if (magnitude >= 0x7c00U) return float_from_bits(sign | kFloatInfinityBits | (magnitude << 13));
  if (magnitude < 0x400U) return float_from_bits(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24F));
  return float_from_bits(sign | ((magnitude << 13) + (112U << 23)));
#endif
}

// Rounds to nearest, ties to even; overflows to infinity.
WD_HOST_DEVICE uint16_t float_to_f16(float value) {
  const uint32_t sign = (bits_of(value) >> 16) & 0x8000U;
  const uint32_t bits = bits_of(value) & 0x7fffffffU;
  if (bits > kFloatInfinityBits) return 0x7e00;
  if (bits >= bits_of(65520.0F)) return static_cast<uint16_t>(sign | 0x7c00U);
  // Adding 0.5 leaves a subnormal's rounded code in the low bits.
  if (bits < bits_of(0x1p-14F)) return static_cast<uint16_t>(sign | (bits_of(float_from_bits(bits) + 0.5F) & 0x7ffU));
  return static_cast<uint16_t>(sign | ((bits - (112U << 23) + 0xfffU + ((bits >> 13) & 1U)) >> 13));
}

}  // namespace wd
