// From a number to the nearest code. Ties go to the even code, and values past the largest saturate.
#pragma once

#include <cmath>
#include <cstdint>

#include "format/dtype.h"
#include "format/element.h"

namespace wd {

WD_HOST_DEVICE float magnitude_of(float value) { return float_from_bits(bits_of(value) & 0x7fffffffU); }
WD_HOST_DEVICE bool is_nan(float value) { return (bits_of(value) & 0x7fffffffU) > kFloatInfinityBits; }
WD_HOST_DEVICE bool is_finite(float value) { return (bits_of(value) & 0x7fffffffU) < kFloatInfinityBits; }

// A sign, an exponent with this bias, and a mantissa.
template <int Bits, int MantissaBits, int Bias>
WD_HOST_DEVICE uint32_t nearest_small_float(float value, float largest) {
  constexpr int kDropped = 23 - MantissaBits;
  constexpr uint32_t kSmallestNormalBits = (128U - Bias) << 23;
  const uint32_t sign = (bits_of(value) >> 31) << (Bits - 1);
  const float magnitude = magnitude_of(value) < largest ? magnitude_of(value) : largest;
  const uint32_t bits = bits_of(magnitude);
  if (bits < kSmallestNormalBits) {
    // The last place of this float is one subnormal step, so adding it leaves the rounded code in the low bits.
    constexpr uint32_t kAnchorBits = kSmallestNormalBits + (uint32_t{kDropped} << 23);
    return sign | (bits_of(magnitude + float_from_bits(kAnchorBits)) - kAnchorBits);
  }
  const uint32_t rounded = bits + (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1U);
  return sign | ((rounded - ((127U - Bias) << 23)) >> kDropped);
}

// kLargest is the value to which a block's largest magnitude is scaled.
template <class Element>
struct Encoder;

template <>
struct Encoder<E4m3Element> {
  static constexpr float kLargest = 448;
  static WD_HOST_DEVICE uint32_t encode(float value) {
    return is_nan(value) ? 0x7fU : nearest_small_float<8, 3, 7>(value, kLargest);
  }
};

template <>
struct Encoder<E2m1Element> {
  static constexpr float kLargest = 6;
  static WD_HOST_DEVICE uint32_t encode(float value) {
    return is_nan(value) ? 0 : nearest_small_float<4, 1, 1>(value, kLargest);
  }
};

// The value comes with its zero point added.
template <>
struct Encoder<Uint4Element> {
  static constexpr float kLargest = 7.5F;
  static WD_HOST_DEVICE uint32_t encode(float value) {
    if (is_nan(value) || value < 0) return 0;
    return value < 15 ? bits_of(value + 0x1p23F) & 15U : 15U;
  }
};

// The bits of a scale that is positive or NaN. It is kept off zero and infinity, and a power of two rounds up so that
// nothing is clipped.
WD_HOST_DEVICE uint32_t encode_scale(float scale, wd_dtype dtype) {
  if (dtype == WD_E8M0) {
    if (is_nan(scale)) return 255;
    if (scale <= 0x1p-127F) return 0;
    return scale < 0x1p127F ? (bits_of(scale) + 0x7fffffU) >> 23 : 254;
  }
  uint32_t bits = is_nan(scale) ? kFloatNanBits : bits_of(scale);
  if (dtype == WD_BF16) bits = float_to_bf16(scale);
  if (dtype == WD_F16) bits = float_to_f16(scale > 65504 ? 65504 : scale);
  if (dtype == WD_E4M3) bits = Encoder<E4m3Element>::encode(scale);
  return bits == 0 ? 1 : bits;
}

}  // namespace wd
