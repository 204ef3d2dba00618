// More inputs: a panel of weights is widened once, and stays in the first-level cache while they all pass by.
#pragma once

#include "cpu/avx512_sums.h"

namespace wd::cpu::avx512 {

// One slice of a group of rows, widened.
struct Panel {
  Strip weights[kSliceStrips][kRowGroup];
  __m512 scales[kSliceStrips][kRowGroup];
  int strips;
};

// Twelve sums of the strip, twelve of the slice, three inputs and the weights all but fill the 32 registers.
template <bool Scaled, int Inputs>
WD_AVX512_INLINE void multiply_panel(const Panel& panel, const Strip* inputs, Dots::value_type* dots, int row) {
  SliceSums<Scaled, Inputs> sums;
  int strip = 0;
  do {
    WD_EACH(int part = 0; part < kParts; ++part) {
      __m512i x[Inputs];
      WD_EACH(int i = 0; i < Inputs; ++i) x[i] = in_register(inputs[i].parts[part]);
      WD_EACH(int r = 0; r < kRowGroup; ++r) sums.add(r, part, in_register(panel.weights[strip][r].parts[part]), x);
    }
    if constexpr (Scaled) {
      WD_EACH(int r = 0; r < kRowGroup; ++r) sums.scale_strip(r, panel.scales[strip][r]);
    }
    inputs += Inputs;
  } while (++strip < panel.strips);
  WD_EACH(int i = 0; i < Inputs; ++i) { _mm_storeu_ps(&dots[i][row], _mm_loadu_ps(&dots[i][row]) + sums.sums(i)); }
}

// Codes to ask for while a panel is multiplied.
struct Upcoming {
  const uint8_t* codes;
  int64_t row_stride;
  int bytes;  // of each row
};

template <bool Scaled>
WD_AVX512 [[gnu::noinline]] void multiply_inputs(const Panel& panel, const Stretch& stretch, int first_strip,
                                                 Upcoming upcoming, Dots& dots, int row) {
  const int count = static_cast<int>(stretch.tile.inputs.size());
  const int share = ceil_div(upcoming.bytes, ceil_div(count, kInputGroup));
  int fetched = 0;
  for (int input = 0, wanted = share; input < count; input += kInputGroup, wanted += share) {
    for (; !Scaled && fetched < wanted; fetched += kLineBytes) {
      WD_EACH(int r = 0; r < kRowGroup; ++r) __builtin_prefetch(upcoming.codes + r * upcoming.row_stride + fetched);
    }
    const int members = std::min(kInputGroup, count - input);
    const Strip* group = stretch.inputs + input * stretch.places.size() + first_strip * members;
    if (members == kInputGroup) {
      multiply_panel<Scaled, kInputGroup>(panel, group, &dots[input], row);
    } else if (members == 2) {
      multiply_panel<Scaled, 2>(panel, group, &dots[input], row);
    } else {
      multiply_panel<Scaled, 1>(panel, group, &dots[input], row);
    }
  }
}

// Widens the panel of the rows from `row`, and asks for the first `early` strips of the next one.
template <class Codec>
WD_AVX512_INLINE void widen_panel(const Tile& tile, int row, std::span<const StripPlace> places, int early,
                                  Panel& panel) {
  const wd_dtype dtype = scale_dtype_of<Codec>(tile.matrix);
  const int64_t ahead = kRowGroup * tile.matrix.weights.row_stride;
  panel.strips = static_cast<int>(places.size());
  for (int r = 0; r < kRowGroup; ++r) {
    RowReader<Codec> reader;
    reader.start(tile.matrix, tile.expert, row + r);
    reader.prefetch_scales();
    for (int strip = 0; const StripPlace& place : places) {
      if (strip < early) reader.prefetch(place, ahead);
      Strip weights;
      reader.widen(place, weights);
      WD_EACH(int part = 0; part < kParts; ++part) panel.weights[strip][r].parts[part] = weights.parts[part];
      if constexpr (kScalesLanes<Codec>) panel.scales[strip][r] = reader.scales(place, dtype);
      ++strip;
    }
  }
}

template <class Codec>
WD_AVX512 void multiply_panels(const Stretch& stretch, Dots& dots) {
  constexpr int kStripBytes = RowReader<Codec>::kVectors * kVectorBytes;
  const Tile& tile = stretch.tile;
  const int64_t stride = tile.matrix.weights.row_stride;
  const int strips = static_cast<int>(stretch.places.size());
  // Asking for a whole panel of BF16 at once would stall the core, so most of it is spread over the inputs.
  const int early = Codec::kScaled ? kSliceStrips : tile.inputs.size() <= kMaxTileInputs / 2 ? 2 : 1;
  Panel panel;
  for (int row = tile.rows.begin; row < tile.rows.end; row += kRowGroup) {
    for (int first = 0; first < strips; first += kSliceStrips) {
      const auto places = stretch.places.subspan(first, std::min(kSliceStrips, strips - first));
      widen_panel<Codec>(tile, row, places, early, panel);
      const uint8_t* next = tile.matrix.weights.at(tile.expert, row + kRowGroup) + places[0].first_byte;
      const Upcoming upcoming{next + early * kStripBytes, stride, std::max(0, panel.strips - early) * kStripBytes};
      multiply_inputs<kScalesLanes<Codec>>(panel, stretch, first, upcoming, dots, row - tile.rows.begin);
    }
  }
}

}  // namespace wd::cpu::avx512
