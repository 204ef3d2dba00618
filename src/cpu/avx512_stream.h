// One or two inputs: weights are multiplied as they are widened.
#pragma once

#include "cpu/avx512_sums.h"

namespace wd::cpu::avx512 {

constexpr int kAheadBytes = 3 * kPrefetchBytes;

template <class Codec, int Inputs>
WD_AVX512_INLINE void stream_strip(const RowReader<Codec> (&rows)[kRowGroup], const StripPlace& place, wd_dtype dtype,
                                   const Strip* inputs, SliceSums<kScalesLanes<Codec>, Inputs>& sums) {
  WD_EACH(int r = 0; r < kRowGroup; ++r) {
    rows[r].prefetch(place, kAheadBytes);
    Strip weights;
    rows[r].widen(place, weights);
    WD_EACH(int part = 0; part < kParts; ++part) {
      __m512i x[Inputs];
      WD_EACH(int i = 0; i < Inputs; ++i) x[i] = inputs[i].parts[part];
      sums.add(r, part, weights.parts[part], x);
    }
    if constexpr (kScalesLanes<Codec>) sums.scale_strip(r, rows[r].scales(place, dtype));
  }
}

// Takes rows that lie far apart, since memory gives a few long runs faster than it gives neighbouring rows.
template <class Codec, int Inputs>
WD_AVX512 void stream_rows(const Stretch& stretch, Dots& dots) {
  const Tile& tile = stretch.tile;
  const wd_dtype dtype = scale_dtype_of<Codec>(tile.matrix);
  const int apart = (tile.rows.end - tile.rows.begin) / kRowGroup;
  const int strips = static_cast<int>(stretch.places.size());
  RowReader<Codec> rows[kRowGroup];
  WD_EACH(int r = 0; r < kRowGroup; ++r) rows[r].start(tile.matrix, tile.expert, tile.rows.begin + r * apart);
  for (int row = 0; row < apart; ++row) {
    for (int first = 0; first < strips; first += kSliceStrips) {
      SliceSums<kScalesLanes<Codec>, Inputs> slice;
      for (int strip = first; strip < std::min(strips, first + kSliceStrips); ++strip) {
        stream_strip(rows, stretch.places[strip], dtype, stretch.inputs + strip * Inputs, slice);
      }
      WD_EACH(int i = 0; i < Inputs; ++i) {
        const __m128 sums = slice.sums(i);
        WD_EACH(int r = 0; r < kRowGroup; ++r) dots[i][row + r * apart] += sums[r];
      }
    }
    WD_EACH(int r = 0; r < kRowGroup; ++r) {
      rows[r].advance(tile.matrix, tile.expert, tile.rows.begin + row + 1 + r * apart);
      rows[r].prefetch_scales();
    }
  }
}

}  // namespace wd::cpu::avx512
