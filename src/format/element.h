// The codes that weights are stored in. Each decodes exactly to a float.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/numbers.h"

namespace wd {

struct Bf16Element {
  static constexpr int kBits = 16;
  static WD_HOST_DEVICE float decode(uint32_t code) { return float_from_bits(code << 16); }
};

// A BF16 without the upper four bits of its exponent: bias 15, largest just under 2, no infinity or NaN.
//
// An octet, eight neighbouring codes, takes three words. Word i holds pair i at the places that those bits have in two
// BF16 numbers, and pair 3 fills the gaps. A step of four octets is stored as their words 0, then 1, then 2.
struct Packed12Element {
  static constexpr int kBits = 12;
  static constexpr int kWords = 3;
  static constexpr int kStep = 32;
  static constexpr uint32_t kPairMask = 0x87ff87ffU;

  // Codes are given as they lie in a pair, so the sign is bit 15.
  static WD_HOST_DEVICE float decode(uint32_t code) {
    const uint32_t magnitude = code & 0x7ffU;
    const uint32_t bits =
        magnitude < 128 ? bits_of(static_cast<float>(magnitude) * 0x1p-21F) : (magnitude << 16) + (112U << 23);
    return float_from_bits(bits | ((code & 0x8000U) << 16));
  }

  // The byte, in its row, of a word of the octet that holds `column`.
  static WD_HOST_DEVICE uint32_t word_offset(int column, int word) {
    const auto k = static_cast<uint32_t>(column);
    return k / kStep * 48 + k % kStep / 8 * 4 + word * 16;
  }

  static WD_HOST_DEVICE uint32_t pair(const uint32_t (&words)[kWords], int index) {
    if (index < kWords) return words[index] & kPairMask;
    const uint32_t rotated = words[2] << 4 | words[2] >> 28;  // one instruction places the sign and three low bits
    return (rotated & 0x80078007U) | (words[0] >> 8 & 0x00780078U) | (words[1] >> 4 & 0x07800780U);
  }

  static WD_HOST_DEVICE uint32_t word(const uint32_t (&pairs)[4], int index) {
    if (index == 0) return pairs[0] | (pairs[3] & 0x00780078U) << 8;
    if (index == 1) return pairs[1] | (pairs[3] & 0x07800780U) << 4;
    const uint32_t rotated = pairs[3] & 0x80078007U;
    return pairs[2] | rotated >> 4 | rotated << 28;
  }

  // For rows aligned to 4 bytes.
  static WD_HOST_DEVICE void load(uint32_t (&words)[kWords], const uint8_t* row, int column) {
    for (int i = 0; i < kWords; ++i) {
#ifdef __CUDA_ARCH__
      words[i] = *reinterpret_cast<const uint32_t*>(row + word_offset(column, i));
#else
      std::memcpy(&words[i], row + word_offset(column, i), sizeof words[i]);
#endif
    }
  }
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
  } else if constexpr (Element::kBits == 12) {
    uint32_t words[Element::kWords];
    Element::load(words, row, column);
    return (Element::pair(words, column % 8 / 2) >> (k % 2 * 16)) & 0xffffU;
  } else if constexpr (Element::kBits == 8) {
    return row[k];
  } else {
    return (row[k / 2] >> (k % 2 * 4)) & 15U;
  }
}

}  // namespace wd
