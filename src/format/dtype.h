// Reading and writing one value whose type is known only at run time.
#pragma once

#include <warpdecode/warpdecode.h>

#include <cstdint>

#include "base/numbers.h"
#include "format/element.h"

namespace wd {

WD_HOST_DEVICE constexpr int dtype_bytes(wd_dtype dtype) {
  constexpr uint32_t kNibbleForEach = 0x11844221U;  // no branches, since kernels ask
  return static_cast<int>((kNibbleForEach >> (4 * dtype)) & 15U);
}

// Loading is apart from decoding so that a kernel can ask for a value long before it needs it.
WD_HOST_DEVICE uint32_t load_bits(const void* address, wd_dtype dtype) {
  if (dtype == WD_F32) return bits_of(*static_cast<const float*>(address));
  if (dtype == WD_BF16 || dtype == WD_F16) return *static_cast<const uint16_t*>(address);
  return *static_cast<const uint8_t*>(address);
}

WD_HOST_DEVICE float decode_bits(uint32_t bits, wd_dtype dtype) {
  if (dtype == WD_F32) return float_from_bits(bits);
  if (dtype == WD_BF16) return bf16_to_float(static_cast<uint16_t>(bits));
  if (dtype == WD_F16) return f16_to_float(static_cast<uint16_t>(bits));
  return dtype == WD_E8M0 ? e8m0_to_float(bits) : E4m3Element::decode(bits);
}

WD_HOST_DEVICE float load_float(const void* address, wd_dtype dtype) {
  return decode_bits(load_bits(address, dtype), dtype);
}

// The next three are for BF16, F16 and F32.
WD_HOST_DEVICE float load_real(const void* address, wd_dtype dtype) {
  if (dtype == WD_F32) return *static_cast<const float*>(address);
  const uint16_t code = *static_cast<const uint16_t*>(address);
  return dtype == WD_BF16 ? bf16_to_float(code) : f16_to_float(code);
}

WD_HOST_DEVICE void store_float(void* address, wd_dtype dtype, float value) {
  if (dtype == WD_F32) {
    *static_cast<float*>(address) = value;
  } else {
    *static_cast<uint16_t*>(address) = dtype == WD_BF16 ? float_to_bf16(value) : float_to_f16(value);
  }
}

WD_HOST_DEVICE float round_to(float value, wd_dtype dtype) {
  if (dtype == WD_F32) return value;
  return decode_bits(dtype == WD_BF16 ? float_to_bf16(value) : float_to_f16(value), dtype);
}

constexpr const char* dtype_name(wd_dtype dtype) {
  constexpr const char* kNames[] = {"default", "BF16", "F16", "F32", "I32", "I64", "E8M0", "E4M3"};
  return kNames[dtype];
}

}  // namespace wd
