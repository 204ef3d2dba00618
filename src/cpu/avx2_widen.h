// Widening 32 neighbouring codes, a step, to four vectors of floats. Every element type splits most cheaply into even
// and odd columns, so the vectors hold columns 0,2..14, 1,3..15, 16,18..30 and 17,19..31.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstdint>

#include "format/matrix.h"

// Set on each function, not on the file, so that no inline function shared with other files is compiled for AVX2.
#define WD_AVX2 [[gnu::target("avx2,fma,f16c")]]
#define WD_AVX2_INLINE WD_AVX2 [[gnu::always_inline]] inline

namespace wd::cpu::avx2 {

constexpr int kStep = 32;
constexpr int kParts = 4;

WD_AVX2_INLINE __m256i load_256(const void* address) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(address));
}

// Widening reads E4M3's NaN as a number, so its codes are watched.
template <class Element>
struct NanLookout {
  static void look_at(const void* /*codes*/) {}
  [[nodiscard]] static bool saw_nan() { return false; }
};

template <>
struct NanLookout<E4m3Element> {
  __m256i largest{};  // of the codes, without their signs

  WD_AVX2_INLINE void look_at(const void* codes) {
    const __m256i bytes = load_256(codes);
    largest = _mm256_max_epu8(largest, _mm256_add_epi8(bytes, bytes));
  }
  [[nodiscard]] WD_AVX2_INLINE bool saw_nan() const {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi8(largest, _mm256_set1_epi8(static_cast<char>(0xfe)))) != 0;
  }
};

// After load(), part() gives the step's values divided by kGain.
template <class Element>
struct Widener;

struct WidensInPlace {
  static constexpr float kGain = 1;
  static constexpr bool kLoadsAhead = false;
  const uint8_t* step = nullptr;

  void load(const void* codes) { step = static_cast<const uint8_t*>(codes); }
};

template <>
struct Widener<Bf16Element> : WidensInPlace {
  [[nodiscard]] WD_AVX2_INLINE __m256 part(int index, __m256 /*zero_point*/ = __m256{}) const {
    const __m256i pairs = load_256(step + index / 2 * sizeof(__m256i));
    return _mm256_castsi256_ps(index % 2 == 0 ? _mm256_slli_epi32(pairs, 16) : pairs & _mm256_set1_epi32(-0x10000));
  }
};

template <>
struct Widener<Uint4Element> : WidensInPlace {
  [[nodiscard]] WD_AVX2_INLINE __m256 part(int index, __m256 zero_point) const {
    const __m256i pairs = _mm256_cvtepu8_epi32(_mm_loadu_si64(step + index / 2 * sizeof(uint64_t)));
    return _mm256_cvtepi32_ps(index % 2 == 0 ? pairs & _mm256_set1_epi32(15) : _mm256_srli_epi32(pairs, 4)) -
           zero_point;
  }
};

// The FP16 numbers wait in memory, from which AMD's cores convert three times as fast as from halves of a register.
struct WidensThroughF16 {
  static constexpr bool kLoadsAhead = true;  // by a step, or the conversions clog the queue while the stores land
  __m256i even_and_odd[2];

  WD_AVX2_INLINE void hold(__m256i even, __m256i odd) {
    even_and_odd[0] = even;
    even_and_odd[1] = odd;
    asm("" : "+m"(even_and_odd));
  }
  [[nodiscard]] WD_AVX2_INLINE __m256 part(int index, __m256 /*zero_point*/) const {
    return _mm256_cvtph_ps(reinterpret_cast<const __m128i*>(&even_and_odd[index % 2])[index / 2]);
  }
};

// Moved into the fields of an FP16 number, a code keeps its subnormals and lacks only the difference of the biases.
template <>
struct Widener<E4m3Element> : WidensThroughF16 {
  static constexpr float kGain = 256;

  WD_AVX2_INLINE void load(const void* codes) {
    const __m256i bytes = load_256(codes);
    const __m256i fields = _mm256_set1_epi16(static_cast<int16_t>(0xbf80));
    const __m256i even = _mm256_maddubs_epi16(_mm256_set1_epi16(128), bytes);  // the low byte, signed, << 7
    hold(even & fields, _mm256_srai_epi16(bytes, 1) & fields);
  }
};

// The codes have FP16's bias. They come as four vectors, each with one pair of every octet, and are transposed.
template <>
struct Widener<Packed12Element> : WidensThroughF16 {
  static constexpr float kGain = 1;

  WD_AVX2_INLINE void load(const void* codes) {
    using Words = uint32_t __attribute__((vector_size(16), aligned(4), may_alias));
    const auto* words = static_cast<const Words*>(codes);
    const Words rotated = words[2] << 4 | words[2] >> 28;
    const Words last = (rotated & 0x80078007U) | (words[0] >> 8 & 0x00780078U) | (words[1] >> 4 & 0x07800780U);
    const __m256i low = interleaved(__m128i(words[0]), __m128i(words[1]));
    const __m256i high = interleaved(__m128i(words[2]), __m128i(last));
    const __m256i octets_0_2 = as_f16(_mm256_unpacklo_epi32(low, high));
    const __m256i octets_1_3 = as_f16(_mm256_unpackhi_epi32(low, high));
    hold(_mm256_unpacklo_epi64(octets_0_2, octets_1_3), _mm256_unpackhi_epi64(octets_0_2, octets_1_3));
  }

 private:
  WD_AVX2_INLINE static __m256i interleaved(__m128i a, __m128i b) {
    return _mm256_set_m128i(_mm_unpackhi_epi16(a, b), _mm_unpacklo_epi16(a, b));
  }
  WD_AVX2_INLINE static __m256i as_f16(__m256i codes) {
    return (codes & _mm256_set1_epi16(-0x8000)) | (_mm256_slli_epi16(codes, 3) & _mm256_set1_epi16(0x3ff8));
  }
};

// Each value fits the upper byte of an FP16 number, so one byte shuffle looks up sixteen.
template <>
struct Widener<E2m1Element> : WidensThroughF16 {
  static constexpr float kGain = 1;

  WD_AVX2_INLINE void load(const void* codes) {
    constexpr int64_t kPositive = 0x464442403e3c3800;
    constexpr auto kNegative = static_cast<int64_t>(kPositive | 0x8080808080808080);
    const __m256i table = _mm256_set_epi64x(kNegative, kPositive, kNegative, kPositive);
    const __m256i bytes = _mm256_cvtepu8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(codes)));
    const __m256i index = _mm256_set1_epi16(0x0f00);
    hold(_mm256_shuffle_epi8(table, _mm256_slli_epi16(bytes, 8) & index),
         _mm256_shuffle_epi8(table, _mm256_slli_epi16(bytes, 4) & index));
  }
};

// Every one-byte scale and zero point, decoded: broadcasting from a table takes no vector unit.
struct ByteTables {
  std::array<float, 256> e8m0;
  std::array<float, 256> e4m3;
  std::array<float, 16> uint4;
};
const ByteTables& byte_tables();

template <class Codec>
class RowReader {
 public:
  static constexpr bool kSplitSteps = Codec::kSpan == kStep / 2;  // each half of a step has its own scale
  static_assert(kSplitSteps || Codec::kSpan % kStep == 0);

  WD_AVX2_INLINE void start(const Matrix& matrix, int expert, int row) {
    weights_ = matrix.weights.at(expert, row);
    if constexpr (Codec::kScaled) scales_ = matrix.scale_row(expert, row);
    if constexpr (Codec::kZeroPoints) zero_points_ = matrix.zero_points.at(expert, row / 8) + row % 8 / 2;
    zero_point_shift_ = row % 2 * 4;
  }

  [[nodiscard]] const uint8_t* codes(int64_t column) const {
    constexpr int kBits = Codec::Element::kBits;
    return weights_ + (kBits == 4 ? column >> 1 : (column * kBits) >> 3);
  }

  [[nodiscard]] WD_AVX2_INLINE __m256 zero_point(const ByteTables& tables, int64_t block) const {
    if (!Codec::kZeroPoints) return _mm256_set1_ps(Uint4Element::kDefaultZeroPoint);
    return _mm256_set1_ps(tables.uint4[(zero_points_[4 * block] >> zero_point_shift_) & 15]);
  }

  [[nodiscard]] WD_AVX2_INLINE __m256 scale(const ByteTables& tables, wd_dtype dtype, int64_t block) const {
    if (!Codec::kScaled) return _mm256_set1_ps(1);
    if (dtype == WD_F32) return _mm256_set1_ps(load_float(scales_ + 4 * block, WD_F32));
    if (dtype == WD_E8M0) return _mm256_set1_ps(tables.e8m0[scales_[block]]);
    if (dtype == WD_E4M3) return _mm256_set1_ps(tables.e4m3[scales_[block]]);
    const __m256i copies = _mm256_set1_epi16(static_cast<int16_t>(load_bits(scales_ + 2 * block, WD_F16)));
    return dtype == WD_F16 ? _mm256_cvtph_ps(_mm256_castsi256_si128(copies))
                           : _mm256_castsi256_ps(_mm256_slli_epi32(copies, 16));
  }

 private:
  const uint8_t* weights_ = nullptr;
  const uint8_t* scales_ = nullptr;
  const uint8_t* zero_points_ = nullptr;
  int zero_point_shift_ = 0;
};

}  // namespace wd::cpu::avx2
