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

struct Step {
  __m256 part[4];
};

WD_AVX2_INLINE __m256i load_256(const void* address) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(address));
}

// Values come out divided by kGain. The codes that stand for NaN may come out as numbers; saw_nan() then says so.
template <class Element>
struct Widener;

struct PlainWidener {
  static constexpr float kGain = 1;
  [[nodiscard]] static bool saw_nan() { return false; }
};

template <>
struct Widener<Bf16Element> : PlainWidener {
  WD_AVX2_INLINE static Step widen(const void* codes, __m256 /*zero_point*/ = __m256{}) {
    const __m256i first = load_256(codes);
    const __m256i second = load_256(static_cast<const __m256i*>(codes) + 1);
    const __m256i upper = _mm256_set1_epi32(-0x10000);
    return {{_mm256_castsi256_ps(_mm256_slli_epi32(first, 16)), _mm256_castsi256_ps(first & upper),
             _mm256_castsi256_ps(_mm256_slli_epi32(second, 16)), _mm256_castsi256_ps(second & upper)}};
  }
};

// Moved into the fields of an FP16 number, a code keeps its subnormals and lacks only the difference of the biases.
template <>
struct Widener<E4m3Element> {
  static constexpr float kGain = 256;
  __m256i largest{};  // of the codes, without their signs

  WD_AVX2_INLINE Step widen(const void* codes, __m256 /*zero_point*/) {
    const __m256i bytes = load_256(codes);
    largest = _mm256_max_epu8(largest, _mm256_add_epi8(bytes, bytes));
    const __m256i fields = _mm256_set1_epi16(static_cast<int16_t>(0xbf80));
    const __m256i even = _mm256_srai_epi16(_mm256_slli_epi16(bytes, 8), 1) & fields;
    const __m256i odd = _mm256_srai_epi16(bytes, 1) & fields;
    return {{_mm256_cvtph_ps(_mm256_castsi256_si128(even)), _mm256_cvtph_ps(_mm256_castsi256_si128(odd)),
             _mm256_cvtph_ps(_mm256_extracti128_si256(even, 1)), _mm256_cvtph_ps(_mm256_extracti128_si256(odd, 1))}};
  }
  [[nodiscard]] WD_AVX2_INLINE bool saw_nan() const {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi8(largest, _mm256_set1_epi8(static_cast<char>(0xfe)))) != 0;
  }
};

// Each value fits the upper byte of an FP16 number, so one byte shuffle looks up sixteen.
template <>
struct Widener<E2m1Element> : PlainWidener {
  WD_AVX2_INLINE static Step widen(const void* codes, __m256 /*zero_point*/) {
    constexpr uint64_t kPositive = 0x464442403e3c3800;
    constexpr uint64_t kSigns = 0x8080808080808080;
    const __m128i table = _mm_set_epi64x(static_cast<int64_t>(kPositive | kSigns), kPositive);
    const __m128i bytes = _mm_loadu_si128(static_cast<const __m128i*>(codes));
    const __m128i nibble = _mm_set1_epi8(15);
    const __m128i even = _mm_shuffle_epi8(table, bytes & nibble);
    const __m128i odd = _mm_shuffle_epi8(table, _mm_srli_epi16(bytes, 4) & nibble);
    const __m128i zero = _mm_setzero_si128();
    return {{_mm256_cvtph_ps(_mm_unpacklo_epi8(zero, even)), _mm256_cvtph_ps(_mm_unpacklo_epi8(zero, odd)),
             _mm256_cvtph_ps(_mm_unpackhi_epi8(zero, even)), _mm256_cvtph_ps(_mm_unpackhi_epi8(zero, odd))}};
  }
};

template <>
struct Widener<Uint4Element> : PlainWidener {
  WD_AVX2_INLINE static Step widen(const void* codes, __m256 zero_point) {
    const __m256i first = _mm256_cvtepu8_epi32(_mm_loadu_si64(codes));
    const __m256i second = _mm256_cvtepu8_epi32(_mm_loadu_si64(static_cast<const uint8_t*>(codes) + 8));
    const __m256i nibble = _mm256_set1_epi32(15);
    return {{_mm256_cvtepi32_ps(first & nibble) - zero_point,
             _mm256_cvtepi32_ps(_mm256_srli_epi32(first, 4)) - zero_point,
             _mm256_cvtepi32_ps(second & nibble) - zero_point,
             _mm256_cvtepi32_ps(_mm256_srli_epi32(second, 4)) - zero_point}};
  }
};

// Every one-byte scale and zero point, decoded: broadcasting from a table takes no vector unit.
struct ByteTables {
  std::array<float, 256> e8m0;
  std::array<float, 256> e4m3;
  std::array<float, 16> uint4;
};
const ByteTables& byte_tables();

// What a step needs besides its codes. The two halves have scales of their own where blocks are 16 wide.
struct StepScales {
  __m256 half[2];
  __m256 zero_point;
};

template <class Codec>
class RowReader : public Widener<typename Codec::Element> {
 public:
  static constexpr bool kSplitSteps = Codec::kSpan == kStep / 2;
  static_assert(kSplitSteps || Codec::kSpan % kStep == 0);

  WD_AVX2_INLINE void start(const Matrix& matrix, int expert, int row) {
    weights_ = matrix.weights.at(expert, row);
    if constexpr (Codec::kScaled) scales_ = matrix.scale_row(expert, row);
    if constexpr (Codec::kZeroPoints) zero_points_ = matrix.zero_points.at(expert, row / 8) + row % 8 / 2;
    zero_point_shift_ = row % 2 * 4;
  }

  [[nodiscard]] const uint8_t* codes(int64_t column) const { return weights_ + (column * Codec::Element::kBits >> 3); }

  [[nodiscard]] WD_AVX2_INLINE StepScales scales(const ByteTables& tables, wd_dtype dtype, int64_t block) const {
    const __m256 first = scale(tables, dtype, block);
    return {{first, kSplitSteps ? scale(tables, dtype, block + 1) : first},
            _mm256_set1_ps(Codec::kZeroPoints ? tables.uint4[(zero_points_[4 * block] >> zero_point_shift_) & 15]
                                              : Uint4Element::kDefaultZeroPoint)};
  }

 private:
  [[nodiscard]] WD_AVX2_INLINE __m256 scale(const ByteTables& tables, wd_dtype dtype, int64_t block) const {
    if (!Codec::kScaled) return _mm256_set1_ps(1);
    if (dtype == WD_F32) return _mm256_set1_ps(load_float(scales_ + 4 * block, WD_F32));
    if (dtype == WD_E8M0) return _mm256_set1_ps(tables.e8m0[scales_[block]]);
    if (dtype == WD_E4M3) return _mm256_set1_ps(tables.e4m3[scales_[block]]);
    const __m256i copies = _mm256_set1_epi16(static_cast<int16_t>(load_bits(scales_ + 2 * block, WD_F16)));
    return dtype == WD_F16 ? _mm256_cvtph_ps(_mm256_castsi256_si128(copies))
                           : _mm256_castsi256_ps(_mm256_slli_epi32(copies, 16));
  }

  const uint8_t* weights_ = nullptr;
  const uint8_t* scales_ = nullptr;
  const uint8_t* zero_points_ = nullptr;
  int zero_point_shift_ = 0;
};

}  // namespace wd::cpu::avx2
