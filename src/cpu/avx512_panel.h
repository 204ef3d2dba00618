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

template <bool Scaled>
WD_AVX512 [[gnu::noinline]] void multiply_inputs(const Panel& panel, const Stretch& stretch, int first_strip,
                                                 Dots& dots, int row) {
  const int count = static_cast<int>(stretch.tile.inputs.size());
  for (int input = 0; input < count; input += kInputGroup) {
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

template <class Codec>
WD_AVX512 void multiply_panels(const Stretch& stretch, Dots& dots) {
  const Tile& tile = stretch.tile;
  const wd_dtype dtype = scale_dtype_of<Codec>(tile.matrix);
  const int64_t stride = tile.matrix.weights.row_stride;
  const int strips = static_cast<int>(stretch.places.size());
  Panel panel;
  for (int row = 0; row < tile.rows.end - tile.rows.begin; row += kRowGroup) {
    for (int first = 0; first < strips; first += kSliceStrips) {
      const auto places = stretch.places.subspan(first, std::min(kSliceStrips, strips - first));
      panel.strips = static_cast<int>(places.size());
      RowReader<Codec> reader;
      for (int r = 0; r < kRowGroup; ++r) {
        reader.start(tile.matrix, tile.expert, tile.rows.begin + row + r);
        reader.prefetch_scales();
        for (int strip = 0; const StripPlace& place : places) {
          reader.prefetch(place, kRowGroup * stride);
          Strip weights;
          reader.widen(place, weights);
          WD_EACH(int part = 0; part < kParts; ++part) panel.weights[strip][r].parts[part] = weights.parts[part];
          if constexpr (kScalesLanes<Codec>) panel.scales[strip][r] = reader.scales(place, dtype);
          ++strip;
        }
      }
      multiply_inputs<kScalesLanes<Codec>>(panel, stretch, first, dots, row);
    }
  }
}

}  // namespace wd::cpu::avx512
