// Widening a strip of codes to BF16, which holds each exactly, and as a normal number. Each element type leaves the
// columns in the order that costs it least, and the inputs are put in that order.
#pragma once

#include "cpu/avx512.h"

namespace wd::cpu::avx512 {

constexpr uint16_t bf16_bits(float exact) { return static_cast<uint16_t>(std::bit_cast<uint32_t>(exact) >> 16); }

// widen() takes the strip's codes, and any zero points in every byte of their lanes. arrange() puts a strip of inputs
// in the same order.
template <class Codec, class Element = typename Codec::Element>
struct Widener;

// For each lane, which 16 columns of the strip it has.
template <class Element>
inline constexpr auto kLaneOrder =
    table_of<kLanes>([](int lane) { return std::is_same_v<Element, E4m3Element> ? lane % 4 * 4 + lane / 4 : lane; });

template <class Codec>
struct Widener<Codec, Bf16Element> {
  WD_AVX512_INLINE static void widen(const __m512i (&codes)[8], __m512i /*zero_points*/, Strip& weights) {
    WD_EACH(int i = 0; i < kParts; ++i) weights.parts[i] = codes[i];
  }
  static void arrange(Strip& /*inputs*/) {}
};

// A row has one scale, so a lane may have any columns: part i of each half holds pair i of 16 octets.
template <class Codec>
struct Widener<Codec, Packed12Element> {
  WD_AVX512_INLINE static void widen(const __m512i (&codes)[6], __m512i /*zero_points*/, Strip& weights) {
    __mmask32 normal[2] = {~0U, ~0U};
    WD_EACH(int half = 0; half < 2; ++half) {
      const __m512i* source = codes + 3 * half;
      const __m512i words[] = {word<0>(source), word<1>(source), word<2>(source)};
      const __m512i middle =
          select_bits(words_of(0x0078), _mm512_srli_epi32(words[0], 8), _mm512_rol_epi32(words[2], 4));
      const __m512i last = select_bits(words_of(0x0780), _mm512_srli_epi32(words[1], 4), middle);
      WD_EACH(int i = 0; i < 4; ++i) {
        const __m512i pairs = select_bits(words_of(0x87ff), i < 3 ? words[i] : last, words_of(kBias));
        normal[half] = _mm512_mask_test_epi16_mask(normal[half], pairs, words_of(kExponent));
        weights.parts[4 * half + i] = pairs;
      }
    }
    if ((normal[0] & normal[1]) == ~0U) [[likely]]
      return;
    WD_EACH(__m512i & part : weights.parts) part = with_subnormals(part);
  }
  WD_AVX512_INLINE static void arrange(Strip& inputs) {
    deal<4>(inputs.parts);
    deal<4>(inputs.parts + 4);
  }

 private:
  static constexpr int kBias = 112 << 7;
  static constexpr int kExponent = 0x0780;

  template <int Index>
  WD_AVX512_INLINE static __m512i word(const __m512i* source) {
    static constexpr auto kPlaces = table_of<kLanes>([](int octet) { return octet / 4 * 12 + Index * 4 + octet % 4; });
    constexpr __mmask16 kInLast = Index == 2 ? 0xff00 : 0xf000;
    const __m512i places = load_512(&kPlaces);
    return _mm512_mask_permutexvar_epi32(_mm512_permutex2var_epi32(source[0], places, source[1]), kInLast, places,
                                         source[2]);
  }

  // Puts right the codes whose exponent is zero.
  WD_AVX512_INLINE static __m512i with_subnormals(__m512i pairs) {
    const __m512i sizes = pairs & words_of(0x007f);
    const __m512 even = _mm512_cvtepi32_ps(sizes & _mm512_set1_epi32(0xffff)) * 0x1p-21F;
    const __m512 odd = _mm512_cvtepi32_ps(_mm512_srli_epi32(sizes, 16)) * 0x1p-21F;
    const __m512i values =
        _mm512_srli_epi32(_mm512_castps_si512(even), 16) | _mm512_castps_si512(odd) | (pairs & words_of(0x8000));
    return _mm512_mask_mov_epi16(pairs, _mm512_testn_epi16_mask(pairs, words_of(kExponent)), values);
  }
};

// Two byte permutes look up the halves of 64 numbers. The other shuffles stay within 128 bits, which is cheaper.
template <class Codec>
struct Widener<Codec, E4m3Element> {
  WD_AVX512_INLINE static void widen(const __m512i (&codes)[4], __m512i /*zero_points*/, Strip& weights) {
    WD_EACH(int i = 0; i < 4; ++i) {
      const __m512i first =
          i < 2 ? _mm512_unpacklo_epi16(codes[0], codes[1]) : _mm512_unpackhi_epi16(codes[0], codes[1]);
      const __m512i second =
          i < 2 ? _mm512_unpacklo_epi16(codes[2], codes[3]) : _mm512_unpackhi_epi16(codes[2], codes[3]);
      const __m512i bytes = i % 2 == 0 ? _mm512_unpacklo_epi32(first, second) : _mm512_unpackhi_epi32(first, second);
      const __m512i low = byte_of_size<0>(bytes);
      const __m512i high = select_bits(words_of(0x7f7f), byte_of_size<1>(bytes), bytes);
      weights.parts[2 * i] = _mm512_unpacklo_epi8(low, high);
      weights.parts[2 * i + 1] = _mm512_unpackhi_epi8(low, high);
    }
  }
  WD_AVX512_INLINE static void arrange(Strip& inputs) {
    deal<kParts>(inputs.parts);
    const __m512i order = load_512(&kLaneOrder<E4m3Element>);
    WD_EACH(__m512i & part : inputs.parts) part = _mm512_permutexvar_epi32(order, part);
  }

 private:
  template <int Byte>
  WD_AVX512_INLINE static __m512i byte_of_size(__m512i codes) {
    alignas(kVectorBytes) static constexpr auto kTable =
        table_of<128>([](int code) { return static_cast<uint8_t>(bf16_bits(kE4m3Values[code]) >> 8 * Byte); });
    return _mm512_permutex2var_epi8(load_512(kTable.data()), codes, load_512(&kTable[kVectorBytes]));
  }
};

// A word permute looks up the low five bits of each word. A part holds columns i and i + 4 of an octet.
template <class Codec, class Element>
  requires(Element::kBits == 4)
struct Widener<Codec, Element> {
  WD_AVX512_INLINE static void widen(const __m512i (&codes)[2], __m512i zero_points, Strip& weights) {
    alignas(kVectorBytes) static constexpr auto kTable = table_of<32>([](int index) {
      if (std::is_same_v<Element, E2m1Element>) return bf16_bits(kE2m1Values[index % 16]);
      if (Codec::kZeroPoints) return bf16_bits(static_cast<float>(index < 16 ? index : index - 32));
      return bf16_bits(static_cast<float>(index % 16) - Uint4Element::kDefaultZeroPoint);
    });
    __m512i octets[] = {codes[0], codes[1]};
    deal<2>(octets);
    WD_EACH(int half = 0; half < 2; ++half) {
      WD_EACH(int i = 0; i < 2; ++i) {
        __m512i indices = i == 0 ? octets[half] : _mm512_srli_epi16(octets[half], 4);
        if constexpr (Codec::kZeroPoints) indices = _mm512_sub_epi8(indices & words_of(0x0f0f), zero_points);
        weights.parts[4 * half + i] = _mm512_permutexvar_epi16(indices, load_512(&kTable));
        weights.parts[4 * half + i + 2] = _mm512_permutexvar_epi16(_mm512_srli_epi16(indices, 8), load_512(&kTable));
      }
    }
  }
  WD_AVX512_INLINE static void arrange(Strip& inputs) {
    const __m512i order = _mm512_set4_epi32(0x0f0e0706, 0x0d0c0504, 0x0b0a0302, 0x09080100);
    WD_EACH(__m512i & part : inputs.parts) part = _mm512_shuffle_epi8(part, order);
    deal<kParts>(inputs.parts);
  }
};

}  // namespace wd::cpu::avx512
