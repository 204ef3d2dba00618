// The order in which the AVX-512 loops add, which is the same for any number of inputs. Sixteen FP32 lanes each add
// their columns of a slice in turn, and the lanes' sum is then added to the dot product. Where there are block scales,
// each strip has sums of its own, which are scaled as they are added to the slice's.
#pragma once

#include <span>

#include "cpu/avx512_rows.h"

namespace wd::cpu::avx512 {

constexpr int kSliceStrips = 4;

// Some whole slices of the rows, with the tile's inputs arranged.
struct Stretch {
  const Tile& tile;
  std::span<const StripPlace> places;
  const Strip* inputs;  // in groups, each [strip][input]
};

// Makes the compiler work the value out here and only once, not put it off and spill what it would consume.
template <class Vector>
WD_AVX512_INLINE Vector in_register(Vector value) {
  asm volatile("" : "+v"(value));
  return value;
}

// The sums of four vectors' lanes.
WD_AVX512_INLINE __m128 sums_of_lanes(__m512 a, __m512 b, __m512 c, __m512 d) {
  const __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const __m512 quarters = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

// The lanes of a group of rows' dot products with some inputs, over a slice, in registers.
template <bool Scaled, int Inputs>
class SliceSums {
 public:
  WD_AVX512_INLINE SliceSums() {
    WD_EACH(int i = 0; i < Inputs; ++i) { WD_EACH(int r = 0; r < kRowGroup; ++r) slice_[i][r] = __m512{}; }
  }

  WD_AVX512_INLINE void add(int r, int part, __m512i weights, const __m512i (&inputs)[Inputs]) {
    WD_EACH(int i = 0; i < Inputs; ++i) {
      __m512 sums;
      if (Scaled && part == 0) {
        asm volatile("vpxord %x0, %x0, %x0" : "=v"(sums));  // or the compiler copies a zero, which takes longer
      } else {
        sums = (Scaled ? strip_ : slice_)[i][r];
      }
      sums = _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(weights), reinterpret_cast<__m512bh>(inputs[i]));
      (Scaled ? strip_ : slice_)[i][r] = in_register(sums);
    }
  }

  WD_AVX512_INLINE void scale_strip(int r, __m512 scales) {
    WD_EACH(int i = 0; i < Inputs; ++i) slice_[i][r] = in_register(_mm512_fmadd_ps(strip_[i][r], scales, slice_[i][r]));
  }

  // One for each row.
  [[nodiscard]] WD_AVX512_INLINE __m128 sums(int i) const {
    return sums_of_lanes(slice_[i][0], slice_[i][1], slice_[i][2], slice_[i][3]);
  }

 private:
  __m512 slice_[Inputs][kRowGroup];
  __m512 strip_[Inputs][kRowGroup];
};

}  // namespace wd::cpu::avx512
