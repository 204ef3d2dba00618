// The codes that weights are stored in. Each decodes exactly to a float.
#pragma once

#include <cstdint>

#include "base/numbers.h"

namespace wd {

struct Bf16Element {
  static constexpr int kBits = 16;
  static WD_HOST_DEVICE float decode(uint32_t code) { return float_from_bits(code << 16); }
};

// float8_e4m3fn: bias 7, largest 448, no infinity; 0x7F and 0xFF are NaN.
struct E4m3Element {
  static constexpr int kBits = 8;
  static WD_HOST_DEVICE float decode(uint32_t code) {
    const uint32_t magnitude = code & 0x7fU;
    if (magnitude == 0x7fU) return float_from_bits(kFloatNanBits);
    const uint32_t bits =
        magnitude < 8 ? bits_of(static_cast<float>(magnitude) * 0x1p-9F) : (magnitude << 20) + (120U << 23);
    return float_from_bits(bits | ((code & 0x80U) << 24));
  }
};

// A sign bit over 0, 0.5, 1, 1.5, 2, 3, 4, 6.
struct E2m1Element {
  static constexpr int kBits = 4;
  static WD_HOST_DEVICE float decode(uint32_t code) {
    const uint32_t magnitude = code & 7U;
    const uint32_t bits = magnitude < 2 ? magnitude * bits_of(0.5F) : (magnitude << 22) + (126U << 23);
    return float_from_bits(bits | ((code & 8U) << 28));
  }
};

// An unsigned code, from which a zero point is taken.
struct Uint4Element {
  static constexpr int kBits = 4;
  static constexpr float kDefaultZeroPoint = 8;
  static WD_HOST_DEVICE float decode(uint32_t code) { return static_cast<float>(code); }
};

// 2^(code - 127); 255 is NaN.
WD_HOST_DEVICE float e8m0_to_float(uint32_t code) {
  const uint32_t bits = code << 23;
  const float power = float_from_bits(bits > 0x00400000U ? bits : 0x00400000U);
  return power + (power * 0);  // turns infinity into NaN
}

template <class Element>
WD_HOST_DEVICE uint32_t code_at(const uint8_t* row, int column) {
  const auto k = static_cast<int64_t>(column);
  if constexpr (Element::kBits == 16) {
    return row[2 * k] | (uint32_t{row[2 * k + 1]} << 8);
  } else if constexpr (Element::kBits == 8) {
    return row[k];
  } else {
    return (row[k / 2] >> (k % 2 * 4)) & 15U;
  }
}

}  // namespace wd
