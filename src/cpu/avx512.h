// What the AVX-512 files share.
#pragma once

// GCC 12 takes the undefined vectors inside its own intrinsics for uninitialised ones.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <algorithm>
#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/tables.h"

// Set on each function, not on the file, so that no inline function shared with other files is compiled for AVX-512.
#define WD_AVX512 [[gnu::target("avx2,fma,f16c,bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16")]]
#define WD_AVX512_INLINE WD_AVX512 [[gnu::always_inline]] inline
#define WD_EACH _Pragma("GCC unroll 8") for

namespace wd::cpu::avx512 {

// The loops take a strip of 256 neighbouring columns at a time, which is eight vectors of BF16 pairs. Where there are
// block scales, a lane has the same 16 columns in all eight, so that one multiplication scales the strip's sums.
constexpr int kLanes = 16;
constexpr int kParts = 8;
constexpr int kLaneColumns = 2 * kParts;
constexpr int kStripColumns = kLanes * kLaneColumns;
constexpr int kVectorBytes = 64;

struct Strip {
  __m512i parts[kParts];
};

WD_AVX512_INLINE __m512i load_512(const void* address) { return _mm512_loadu_si512(address); }

WD_AVX512_INLINE __mmask64 first_bytes(int count) { return _bzhi_u64(~uint64_t{0}, std::clamp(count, 0, 64)); }

// Reads only `bytes`, and leaves zeros after them.
template <int Count>
WD_AVX512_INLINE void load_vectors(const void* address, int bytes, __m512i (&vectors)[Count]) {
  const auto* source = static_cast<const uint8_t*>(address);
  if (bytes == Count * kVectorBytes) [[likely]] {
    WD_EACH(int i = 0; i < Count; ++i) vectors[i] = load_512(source + i * kVectorBytes);
  } else {
    WD_EACH(int i = 0; i < Count; ++i) {
      vectors[i] = _mm512_maskz_loadu_epi8(first_bytes(bytes - i * kVectorBytes), source + i * kVectorBytes);
    }
  }
}

// Deals the lanes of some vectors out like cards: the i-th of them all goes to vector i % Count.
template <int Count>
WD_AVX512_INLINE void deal(__m512i* vectors) {
  constexpr int kRounds = std::countr_zero(unsigned{Count});
  static constexpr auto kEven = table_of<kLanes>([](int lane) { return 2 * lane; });
  static constexpr auto kOdd = table_of<kLanes>([](int lane) { return 2 * lane + 1; });
  WD_EACH(int round = 0; round < kRounds; ++round) {
    __m512i dealt[Count];
    WD_EACH(int i = 0; i < Count / 2; ++i) {
      dealt[i] = _mm512_permutex2var_epi32(vectors[2 * i], load_512(&kEven), vectors[2 * i + 1]);
      dealt[Count / 2 + i] = _mm512_permutex2var_epi32(vectors[2 * i], load_512(&kOdd), vectors[2 * i + 1]);
    }
    WD_EACH(int i = 0; i < Count; ++i) vectors[i] = dealt[i];
  }
}

// The bits of `ones` where the mask is set, and of `zeros` elsewhere.
WD_AVX512_INLINE __m512i select_bits(__m512i mask, __m512i ones, __m512i zeros) {
  return _mm512_ternarylogic_epi32(ones, mask, zeros, 0xe2);
}

WD_AVX512_INLINE __m512i words_of(int bits) { return _mm512_set1_epi16(static_cast<int16_t>(bits)); }

}  // namespace wd::cpu::avx512
