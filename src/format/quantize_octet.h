// Eight neighbouring codes of a row: whole 32-bit words in every format, and never astride two scale blocks.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "format/element.h"

namespace wd {

constexpr int kOctet = 8;

template <int Bits>
struct Octet {
  static constexpr int kWords = Bits / 4;
  uint32_t words[kWords];

  [[nodiscard]] WD_HOST_DEVICE uint32_t code(int i) const {
    return (words[i * Bits / 32] >> (i * Bits % 32)) & ((1U << Bits) - 1);
  }
  WD_HOST_DEVICE void set(int i, uint32_t value) { words[i * Bits / 32] |= value << (i * Bits % 32); }
};

template <int Bits>
WD_HOST_DEVICE uint8_t* octet_address(const uint8_t* row, int column) {
  return const_cast<uint8_t*>(row) + static_cast<size_t>(static_cast<uint32_t>(column) / kOctet) * Bits;
}

// For rows aligned to 4 bytes.
template <int Bits>
WD_HOST_DEVICE Octet<Bits> load_octet(const uint8_t* row, int column) {
  Octet<Bits> octet;
#ifdef __CUDA_ARCH__
  const auto* words = reinterpret_cast<const uint32_t*>(octet_address<Bits>(row, column));
  for (int i = 0; i < Octet<Bits>::kWords; ++i) octet.words[i] = words[i];
#else
  std::memcpy(&octet, octet_address<Bits>(row, column), sizeof octet);
#endif
  return octet;
}

template <int Bits>
WD_HOST_DEVICE void store_octet(const uint8_t* row, int column, const Octet<Bits>& octet) {
#ifdef __CUDA_ARCH__
  auto* words = reinterpret_cast<uint32_t*>(octet_address<Bits>(row, column));
  for (int i = 0; i < Octet<Bits>::kWords; ++i) words[i] = octet.words[i];
#else
  std::memcpy(octet_address<Bits>(row, column), &octet, sizeof octet);
#endif
}

// For BF16 rows aligned to 2 bytes.
WD_HOST_DEVICE Octet<16> load_dense(const uint8_t* row, int column) {
#ifdef __CUDA_ARCH__
  const uint8_t* address = octet_address<16>(row, column);
  if (reinterpret_cast<uintptr_t>(address) % sizeof(uint4) == 0) {
    const uint4 vector = *reinterpret_cast<const uint4*>(address);
    return {{vector.x, vector.y, vector.z, vector.w}};
  }
  Octet<16> octet{};
  for (int i = 0; i < kOctet; ++i) octet.set(i, reinterpret_cast<const uint16_t*>(address)[i]);
  return octet;
#else
  return load_octet<16>(row, column);
#endif
}

WD_HOST_DEVICE void store_dense(const uint8_t* row, int column, const Octet<16>& octet) {
#ifdef __CUDA_ARCH__
  uint8_t* address = octet_address<16>(row, column);
  if (reinterpret_cast<uintptr_t>(address) % sizeof(uint4) == 0) {
    *reinterpret_cast<uint4*>(address) = make_uint4(octet.words[0], octet.words[1], octet.words[2], octet.words[3]);
    return;
  }
  for (int i = 0; i < kOctet; ++i) reinterpret_cast<uint16_t*>(address)[i] = static_cast<uint16_t>(octet.code(i));
#else
  store_octet(row, column, octet);
#endif
}

// Element::decode(code) less the zero point, without branches or conversions, which would hold a GPU below its memory
// speed. A small float's bits, moved into a float's fields, lack only the difference of the two biases.
template <class Element>
WD_HOST_DEVICE float centred_value(uint32_t code, float zero_point) {
  if constexpr (std::is_same_v<Element, E4m3Element>) {
    const float value = float_from_bits(((code & 0x80U) << 24) | ((code & 0x7fU) << 20)) * 0x1p120F;
    return (code & 0x7fU) == 0x7fU ? float_from_bits(kFloatNanBits) : value;
  } else if constexpr (std::is_same_v<Element, E2m1Element>) {
    return float_from_bits(((code << 28) | (code << 22)) & 0x81c00000U) * 0x1p126F;
  } else if constexpr (std::is_same_v<Element, Uint4Element>) {
    return float_from_bits(code | bits_of(0x1p23F)) - (0x1p23F + zero_point);
  } else {
    return Element::decode(code);
  }
}

// Rounds to nearest. NaN becomes 0x7fff, as the GPU's instruction has it.
WD_HOST_DEVICE uint32_t pack_bf16(float low, float high) {
#ifdef __CUDA_ARCH__
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto rounded = [](float value) { return value == value ? uint32_t{float_to_bf16(value)} : 0x7fffU; };
  return rounded(low) | (rounded(high) << 16);
#endif
}

}  // namespace wd
