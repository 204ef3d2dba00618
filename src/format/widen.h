// Fast, exact widening of an octet, eight neighbouring codes, to four pairs of BF16. The GPU runs this very code,
// except that Hopper has an instruction for E4M3.
//
// The float codes are moved into the low exponent bits of a BF16, where their subnormals are BF16's own, and one
// multiplication by a power of two (the "operand") restores the value.
#pragma once

#include <cstdint>

#include "base/numbers.h"
#include "format/element.h"

namespace wd {

struct Bf16Pairs {
  uint32_t pair[4];
};

// The permute instruction: each selector nibble picks a byte of (high:low), or with its top bit that byte's sign.
WD_HOST_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#else
  for (int i = 0; i < 4; ++i) {
    const uint32_t nibble = selector >> (4 * i);
    const uint32_t byte = (((nibble & 4U) != 0 ? high : low) >> (nibble % 4 * 8)) & 0xffU;
    result |= ((nibble & 8U) != 0 ? (byte >> 7) * 0xffU : byte) << (8 * i);
  }
#endif
  return result;
}

// One instruction, which the compiler would otherwise break up to merge its masks with later ones.
WD_HOST_DEVICE uint32_t select_bits(uint32_t mask, uint32_t where_set, uint32_t elsewhere) {
#ifdef __CUDA_ARCH__
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(result) : "r"(mask), "r"(where_set), "r"(elsewhere));
  return result;
#else
  return (where_set & mask) | (elsewhere & ~mask);
#endif
}

WD_HOST_DEVICE float low_half(uint32_t pair) { return float_from_bits(pair << 16); }
WD_HOST_DEVICE float high_half(uint32_t pair) { return float_from_bits(pair & 0xffff0000U); }

// Half 0 or 1 of a pair, in both halves. On the GPU the instruction that uses it does this for nothing.
WD_HOST_DEVICE uint32_t doubled_half(uint32_t pair, int half) {
#ifdef __CUDA_ARCH__
  uint32_t low;
  uint32_t high;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; mov.b32 %0, {a, a}; mov.b32 %1, {b, b}; }"
      : "=r"(low), "=r"(high)
      : "r"(pair));
  return half == 0 ? low : high;
#else
  return (half == 0 ? pair & 0xffffU : pair >> 16) * 0x00010001U;
#endif
}

WD_HOST_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
#ifdef __CUDA_ARCH__
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
#else
  return float_to_bf16(low_half(a) * low_half(b) + low_half(c)) |
         (uint32_t{float_to_bf16(high_half(a) * high_half(b) + high_half(c))} << 16);
#endif
}

WD_HOST_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) { return fma_pairs(a, b, 0x80008000U); }

#if __CUDA_ARCH__ >= 900
constexpr bool kConvertsE4m3 = true;

// Hopper converts E4M3 to F16, NaN included. The way on to BF16 is through the top half of a float.
__device__ __forceinline__ void convert_e4m3(uint32_t word, uint32_t& low_pair, uint32_t& high_pair) {
  asm("{ .reg .b32 low, high; .reg .b16 a, b; .reg .f32 x, y;\n"
      "mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b;\n"
      "mov.b32 {a, b}, low; cvt.f32.f16 x, a; cvt.f32.f16 y, b; prmt.b32 %0, x, y, 0x7632;\n"
      "mov.b32 {a, b}, high; cvt.f32.f16 x, a; cvt.f32.f16 y, b; prmt.b32 %1, x, y, 0x7632; }"
      : "=r"(low_pair), "=r"(high_pair)
      : "r"(word));
}

// Only the low two bytes.
__device__ __forceinline__ uint32_t convert_e4m3(uint32_t word) {
  uint32_t pair;
  uint32_t unused;
  convert_e4m3(word, pair, unused);
  return pair;
}
#else
constexpr bool kConvertsE4m3 = false;
#endif

template <class Element>
struct Widen;

template <>
struct Widen<Bf16Element> {
  static constexpr int kWords = 4;
  static constexpr uint32_t kOperand = 0;

  static WD_HOST_DEVICE Bf16Pairs octet(const uint32_t (&words)[kWords], uint32_t /*operand*/) {
    return {{words[0], words[1], words[2], words[3]}};
  }
};

template <>
struct Widen<Packed12Element> {
  static constexpr int kWords = Packed12Element::kWords;
  static constexpr uint32_t kOperand = 0x77807780U;  // 2^112

  static WD_HOST_DEVICE Bf16Pairs octet(const uint32_t (&words)[kWords], uint32_t operand) {
    const auto two = [&](int index) { return multiply_pairs(Packed12Element::pair(words, index), operand); };
    return {{two(0), two(1), two(2), two(3)}};
  }
};

template <>
struct Widen<E4m3Element> {
  static constexpr int kWords = 2;
  static constexpr uint32_t kOperand = 0x7b807b80U;  // 2^120

  static WD_HOST_DEVICE uint32_t two(uint32_t word, uint32_t selector, uint32_t operand) {
    return multiply_pairs((permute_bytes(word, 0, selector) << 4) & 0x87f087f0U, operand);
  }
  static WD_HOST_DEVICE Bf16Pairs octet(const uint32_t (&words)[kWords], uint32_t operand) {
#if __CUDA_ARCH__ >= 900
    Bf16Pairs converted;
    for (int i = 0; i < kWords; ++i) convert_e4m3(words[i], converted.pair[2 * i], converted.pair[2 * i + 1]);
    return converted;
#else
    return {{two(words[0], 0x9180, operand), two(words[0], 0xb3a2, operand), two(words[1], 0x9180, operand),
             two(words[1], 0xb3a2, operand)}};
#endif
  }
};

// Four-bit octets come out as (0,4), (1,5), (2,6), (3,7).
template <>
struct Widen<E2m1Element> {
  static constexpr int kWords = 1;
  static constexpr uint32_t kOperand = 0x7e807e80U;  // 2^126

  // A BF16's sign lies six bits further from its magnitude than a nibble's. Two shifted copies of the word open that
  // gap for two nibbles at once.
  static WD_HOST_DEVICE Bf16Pairs octet(const uint32_t (&words)[kWords], uint32_t operand) {
    const auto two = [&](uint32_t placed) { return multiply_pairs(placed & 0x81c081c0U, operand); };
    const uint32_t low = select_bits(0x01ff01ffU, words[0] << 2, words[0] << 8);
    const uint32_t high = select_bits(0x01ff01ffU, words[0] >> 6, words[0]);
    return {{two(low << 4), two(low), two(high << 4), two(high)}};
  }

  // Every E2M1 code times every E8M0 scale is a BF16, once it is divided by kPowerShrink. Scales up to 1 can ride in
  // the operand, and the others take a second multiplication.
  static constexpr float kPowerShrink = 4;
  static WD_HOST_DEVICE bool are_small_powers(uint32_t e8m0_pair) { return (e8m0_pair & 0x00800080U) == 0; }
  static WD_HOST_DEVICE uint32_t operands_with_small_powers(uint32_t e8m0_pair) {
    return e8m0_pair * 128 + 0x3e003e00U;  // 2^124 times the scale
  }
  static WD_HOST_DEVICE Bf16Pairs octet_with_power(const uint32_t (&words)[kWords], uint32_t e8m0) {
    Bf16Pairs weights = octet(words, 0x7d807d80U);
    for (uint32_t& pair : weights.pair) pair = multiply_pairs(pair, doubled_half(bits_of(e8m0_to_float(e8m0)), 1));
    return weights;
  }

  // An E2M1 code times an E4M3 scale is exact in BF16, so that scale can ride in the operand. To keep the operand
  // finite, the products come out smaller by kShrink.
  static constexpr float kShrink = 256;
  static WD_HOST_DEVICE uint32_t operands_with_scales(uint32_t e4m3_pair) {
    constexpr uint32_t kFactor = 0x7a807a80U;  // 2^118
#if __CUDA_ARCH__ >= 900
    return multiply_pairs(convert_e4m3(permute_bytes(e4m3_pair, 0, 0x20)), kFactor);
#else
    const uint32_t scales = Widen<E4m3Element>::two(e4m3_pair, 0xa280, Widen<E4m3Element>::kOperand);
    const uint32_t nans = permute_bytes((e4m3_pair + 0x00010001U) ^ e4m3_pair, 0, 0xaa88);
    return multiply_pairs(scales, kFactor) | nans;
#endif
  }
};

// A code in the mantissa of 128 reads as 128 + code; the operand is -(128 + zero point).
template <>
struct Widen<Uint4Element> {
  static constexpr int kWords = 1;
  static constexpr uint32_t kOperand = 0xc308c308U;

  static WD_HOST_DEVICE uint32_t two(uint32_t word, uint32_t operand) {
    return fma_pairs(select_bits(0x000f000fU, word, 0x43004300U), 0x3f803f80U, operand);
  }
  static WD_HOST_DEVICE Bf16Pairs octet(const uint32_t (&words)[kWords], uint32_t operand) {
    return {{two(words[0], operand), two(words[0] >> 4, operand), two(words[0] >> 8, operand),
             two(words[0] >> 12, operand)}};
  }
  static WD_HOST_DEVICE uint32_t operands_with_zero_points(uint32_t pair) { return pair | 0xc300c300U; }
};

// A dot product does not care about order, so the activations follow the weights.
template <class Element>
WD_HOST_DEVICE Bf16Pairs in_widened_order(const Bf16Pairs& x) {
  if constexpr (Element::kBits != 4) return x;
  return {{permute_bytes(x.pair[0], x.pair[2], 0x5410), permute_bytes(x.pair[0], x.pair[2], 0x7632),
           permute_bytes(x.pair[1], x.pair[3], 0x5410), permute_bytes(x.pair[1], x.pair[3], 0x7632)}};
}

// Where that order puts a column.
WD_HOST_DEVICE constexpr uint32_t widened_place(int bits, uint32_t column) {
  return bits == 4 ? (column & ~7U) + column % 4 * 2 + column / 4 % 2 : column;
}

// Widening by bits reads E4M3's NaN as 480. A NaN weight makes its whole dot product NaN, so it is enough to watch for
// one and to spoil any octet of the row afterwards.
template <class Element>
struct NanWatch {
  uint32_t carries = 0;

  WD_HOST_DEVICE void look_at(const uint32_t (&words)[Widen<Element>::kWords]) {
    if constexpr (Element::kBits == 8 && !kConvertsE4m3) {
      // Adding 1 flips a byte's top bit only if the byte is NaN, or if a NaN below it carried.
      for (const uint32_t word : words) carries |= (word + 0x01010101U) ^ word;
    }
  }
  WD_HOST_DEVICE void spoil(Bf16Pairs& weights) const {
    if ((carries & 0x80808080U) != 0) weights.pair[0] = 0x7fc07fc0U;
  }
};

}  // namespace wd
