// One or two inputs: weights are multiplied as they are widened.
#pragma once

#include "cpu/avx512_sums.h"

namespace wd::cpu::avx512 {

constexpr int kAheadBytes = 3 * kPrefetchBytes;  // these loops are the faster, so memory must start earlier

template <class Codec, int Inputs>
WD_AVX512_INLINE void stream_strip(const RowReader<Codec> (&rows)[kRowGroup], const StripPlace& place, wd_dtype dtype,
                                   int64_t ahead, const Strip* inputs, SliceSums<kScalesLanes<Codec>, Inputs>& sums) {
  WD_EACH(int r = 0; r < kRowGroup; ++r) {
    rows[r].prefetch(place, ahead);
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

// From the end of each stream to the start of the same stream in the next tile.
inline int64_t gap_to_next(const Tile& tile, int apart) {
  if (tile.next_matrix == nullptr) return 0;
  return reinterpret_cast<intptr_t>(tile.next_matrix->weights.at(tile.next_expert, tile.rows.begin)) -
         reinterpret_cast<intptr_t>(tile.matrix.weights.at(tile.expert, tile.rows.begin + apart));
}

template <class Codec>
[[gnu::always_inline]] inline void prefetch_next_scales(const Tile& tile, int apart) {
  if (!Codec::kScaled || tile.next_matrix == nullptr) return;
  for (int row = tile.rows.begin; row < tile.rows.end; row += apart) {
    const uint8_t* scales = tile.next_matrix->scale_row(tile.next_expert, row);
    __builtin_prefetch(scales);
    __builtin_prefetch(scales + kLineBytes);
    if (Codec::kZeroPoints) __builtin_prefetch(tile.next_matrix->zero_points.at(tile.next_expert, row / 8));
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
  const int64_t stride = tile.matrix.weights.row_stride;
  const int64_t gap = gap_to_next(tile, apart);
  for (int row = 0; row < apart; ++row) {
    const bool near_end = (apart - row) * stride - stride / 2 <= kAheadBytes;
    const int64_t ahead = kAheadBytes + (near_end ? gap : 0);
    if (row == apart * 3 / 4) prefetch_next_scales<Codec>(tile, apart);
    for (int first = 0; first < strips; first += kSliceStrips) {
      SliceSums<kScalesLanes<Codec>, Inputs> slice;
      for (int strip = first; strip < std::min(strips, first + kSliceStrips); ++strip) {
        stream_strip(rows, stretch.places[strip], dtype, ahead, stretch.inputs + strip * Inputs, slice);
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
