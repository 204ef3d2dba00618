// Many inputs: a panel of weights is widened once, and stays in the first-level cache while they all pass by.
#pragma once

#include "cpu/avx2_sums.h"

namespace wd::cpu::avx2 {

// One slice of a group of rows, widened.
struct Panel {
  __m256 weights[kSliceSteps * kParts * kRowGroup];  // [step][part][row]
  float scales[kSliceSteps][kRowGroup];              // of each run
  const __m256* run_ends[kSliceSteps];
  int runs;
  float gain;
};

// Twelve sums, three inputs and one vector of weights fill the sixteen registers.
template <int Inputs>
WD_AVX2_INLINE LaneSums<kRowGroup, Inputs> multiply_run(const __m256*& weights, const __m256* end,
                                                        const __m256*& inputs) {
  LaneSums<kRowGroup, Inputs> sums;
  sums.clear();
  do {
    WD_UNROLLED(int part = 0; part < kParts; ++part) {
      __m256 x[Inputs];
      WD_UNROLLED(int i = 0; i < Inputs; ++i) x[i] = in_register(*inputs++);
      WD_UNROLLED(int r = 0; r < kRowGroup; ++r) sums.add(r, in_register(*weights++), x);
      sums.settle();
    }
  } while (weights != end);
  return sums;
}

template <bool ScalesSums, int Inputs>
WD_AVX2_INLINE void multiply_panel(const Panel& panel, const __m256* inputs, Dots::value_type* dots, int row) {
  const __m256* weights = panel.weights;
  LaneSums<kRowGroup, Inputs> sums;
  if constexpr (ScalesSums) {
    static constexpr __m256 kZeros[kRowGroup * Inputs] = {};
    __m256 slice[kRowGroup * Inputs];  // in memory, since no register is left
    const __m256* before = kZeros;
    for (int run = 0;; ++run) {
      sums = multiply_run<Inputs>(weights, panel.run_ends[run], inputs);
      WD_UNROLLED(int r = 0; r < kRowGroup; ++r) {
        const __m256 scale = _mm256_set1_ps(panel.scales[run][r]);
        WD_UNROLLED(int i = 0; i < Inputs; ++i) {
          sums.lanes[r][i] = _mm256_fmadd_ps(sums.lanes[r][i], scale, before[r * Inputs + i]);
        }
      }
      if (run + 1 == panel.runs) break;
      WD_UNROLLED(int r = 0; r < kRowGroup; ++r) {
        WD_UNROLLED(int i = 0; i < Inputs; ++i) slice[r * Inputs + i] = sums.lanes[r][i];
      }
      before = slice;
    }
  } else {
    sums = multiply_run<Inputs>(weights, panel.run_ends[0], inputs);
  }
  WD_UNROLLED(int i = 0; i < Inputs; ++i) {
    const __m128 sum = ScalesSums ? sums.sums(i) * panel.gain : sums.sums(i);
    _mm_storeu_ps(&dots[i][row], _mm_loadu_ps(&dots[i][row]) + sum);
  }
}

// The codes of the next panel.
struct Upcoming {
  const uint8_t* codes;
  int64_t row_stride;
  int bytes;  // of each row
};

template <bool ScalesSums>
WD_AVX2 [[gnu::noinline]] void multiply_inputs(const Panel& panel, const __m256* inputs, int count, Upcoming upcoming,
                                               Dots& dots, int row) {
  const int64_t parts = (panel.run_ends[panel.runs - 1] - panel.weights) / kRowGroup;
  // A share before each group of inputs, since asking for all at once would stall the core.
  const int share = ceil_div(upcoming.bytes, ceil_div(count, kInputGroup));
  int fetched = 0;
  for (int input = 0, wanted = share; input < count; input += kInputGroup, wanted += share) {
    for (; fetched < wanted; fetched += kLineBytes) {
      WD_UNROLLED(int r = 0; r < kRowGroup; ++r) {
        __builtin_prefetch(upcoming.codes + r * upcoming.row_stride + fetched, 0, 2);
      }
    }
    const __m256* group = inputs + input * parts;
    if (count - input >= kInputGroup) {
      multiply_panel<ScalesSums, kInputGroup>(panel, group, &dots[input], row);
    } else if (count - input == 2) {
      multiply_panel<ScalesSums, 2>(panel, group, &dots[input], row);
    } else {
      multiply_panel<ScalesSums, 1>(panel, group, &dots[input], row);
    }
  }
}

// Takes one slice. Returns whether it saw a NaN code.
template <class Codec>
WD_AVX2 bool multiply_panels(const Stretch& stretch, Dots& dots) {
  using Weights = Widener<Codec, kRowGroup>;
  const Tile& tile = stretch.tile;
  const Matrix matrix = tile.matrix;  // a copy, which the stores below cannot alias
  const Span steps = stretch.steps;
  const int height = tile.rows.end - tile.rows.begin;
  Panel panel;
  panel.gain = Weights::kGain;
  panel.runs = 0;
  Run runs[kSliceSteps];
  for (int step = steps.begin; step < steps.end; step = runs[panel.runs++].end) {
    runs[panel.runs] = run_from<Codec>(matrix, stretch.first_column, step, steps.end);
    panel.run_ends[panel.runs] = panel.weights + (runs[panel.runs].end - steps.begin) * kParts * kRowGroup;
  }
  NanLookout<typename Codec::Element> lookout;
  for (int row = 0; row < height; row += kRowGroup) {
    RowReader<Codec> rows[kRowGroup];
    WD_UNROLLED(int r = 0; r < kRowGroup; ++r) {
      rows[r].start(matrix, tile.expert, tile.rows.begin + row + r, stretch.first_column);
    }
    __m256* target = panel.weights;
    int64_t step = steps.begin;
    for (int run = 0; run < panel.runs; ++run) {
      WD_UNROLLED(int r = 0; r < kRowGroup; ++r) {
        rows[r].enter_block(runs[run].block);
        if constexpr (kScalesSums<Codec>) {
          panel.scales[run][r] = rows[r].scale(scale_dtype_of<Codec>(matrix), runs[run].block)[0];
        }
      }
      for (; step < runs[run].end; ++step, target += kParts * kRowGroup) {
        typename Weights::Staged staged;
        Weights::stage(rows, step, staged, lookout);
        const Weights weights(rows, step, staged);
        WD_UNROLLED(int part = 0; part < kParts; ++part) {
          WD_UNROLLED(int r = 0; r < kRowGroup; ++r) target[part * kRowGroup + r] = weights.part(r, part);
        }
      }
    }
    // After the last rows come the first rows of the next slice.
    const bool wraps = row + kRowGroup == height;
    const int64_t stride = matrix.weights.row_stride;
    const Upcoming upcoming{
        rows[0].codes(wraps ? steps.end : steps.begin) + (kRowGroup - (wraps ? height : 0)) * stride, stride,
        kSliceSteps * RowReader<Codec>::kStepBytes + kLineBytes / 2};
    multiply_inputs<kScalesSums<Codec>>(panel, stretch.inputs, static_cast<int>(tile.inputs.size()), upcoming, dots,
                                        row);
  }
  return lookout.saw_nan();
}

}  // namespace wd::cpu::avx2
