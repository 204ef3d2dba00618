// What the AVX2 files share.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>

#include "cpu/kernels.h"

// Set on each function, not on the file, so that no inline function shared with other files is compiled for AVX2.
#define WD_AVX2 [[gnu::target("avx2,fma,f16c")]]
#define WD_AVX2_INLINE WD_AVX2 [[gnu::always_inline]] inline
#define WD_UNROLLED _Pragma("GCC unroll 4") for

namespace wd::cpu::avx2 {

// The loops take a step of 32 neighbouring columns at a time, which is four vectors of floats.
constexpr int kStep = 32;
constexpr int kParts = 4;

// The whole steps of a row, placed so that none lies astride two scale blocks, unless it is exactly two.
template <class Codec>
Span vector_columns(const Matrix& matrix) {
  constexpr int kAlignment = std::clamp(Codec::kSpan, 1, kStep);
  const int begin = std::min(matrix.columns, round_up(matrix.column_offset, kAlignment) - matrix.column_offset);
  return {begin, begin + (matrix.columns - begin) / kStep * kStep};
}

WD_AVX2_INLINE __m256i load_256(const void* address) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(address));
}

WD_AVX2_INLINE __m256i load_128_twice(const void* address) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(address)));
}

WD_AVX2_INLINE void store_256(void* address, __m256i value) {
  _mm256_storeu_si256(static_cast<__m256i*>(address), value);
}

// Makes the compiler work the value out here, and only once.
WD_AVX2_INLINE __m256 in_register(__m256 value) {
  asm volatile("" : "+x"(value));
  return value;
}

// The even (0) or odd (1) ones of sixteen BF16 numbers.
WD_AVX2_INLINE __m256 half_of_pairs(__m256i pairs, int half) {
  return _mm256_castsi256_ps(half == 0 ? _mm256_slli_epi32(pairs, 16) : pairs & _mm256_set1_epi32(-0x10000));
}

}  // namespace wd::cpu::avx2
