// Up to four inputs: weights are multiplied as they are widened.
#pragma once

#include "cpu/avx2_sums.h"

namespace wd::cpu::avx2 {

constexpr int streams_for(int inputs) { return inputs <= 2 ? kRowGroup : kRowGroup / 2; }

template <class Codec, int Rows, int Inputs>
struct RowStreams {
  using Weights = Widener<Codec, Rows>;
  using Staged = typename Weights::Staged;
  using Sums = LaneSums<Rows, Inputs>;
  static constexpr int kStepBytes = RowReader<Codec>::kStepBytes;
  static constexpr int kStepsALine = std::max(1, kLineBytes / kStepBytes);
  static constexpr int kUnrolled = Weights::kStagesAhead ? 2 : Inputs == 1 ? 4 : 1;
  static constexpr bool kHasStepBlocks = kScalesSums<Codec> && Codec::kSpan == kStep && Inputs <= 2;

  RowReader<Codec> rows[Rows];
  NanLookout<typename Codec::Element> lookout;  // one for all rows, to save registers

  WD_AVX2_INLINE void stage(int64_t step, Staged& staged) { Weights::stage(rows, step, staged, lookout); }

  // Where codes are staged ahead, the first stage holds the next step to do, both before and after.
  template <int Steps>
  WD_AVX2_INLINE void add_steps(int64_t step, int64_t last, Staged (&stages)[2], const __m256* inputs, Sums& sums) {
    WD_UNROLLED(int s = 0; s < Steps; ++s) {
      WD_UNROLLED(int r = 0; r < Rows; ++r) {
        if (s % kStepsALine == 0) __builtin_prefetch(rows[r].codes(step + s) + kPrefetchBytes);
      }
      const Weights weights(rows, step + s, stages[s % 2]);
      if (Weights::kStagesAhead && Steps > 1 && (s + 1 < Steps || step + s < last)) {
        stage(step + s + 1, stages[1 - s % 2]);
      }
      // Parts are the outer loop, so that neighbouring instructions do not wait for each other.
      WD_UNROLLED(int part = 0; part < kParts; ++part) {
        WD_UNROLLED(int r = 0; r < Rows; ++r) {
          sums.add(r, weights.part(r, part), inputs + (s * kParts + part) * Inputs);
        }
      }
      if (Weights::kStagesAhead && Steps == 1 && step < last) stage(step + 1, stages[0]);
      sums.settle();
    }
  }

  // A step that is a whole scale block. Its sums are soon done with, so one row at a time keeps them in registers.
  WD_AVX2_INLINE void add_block(int64_t step, int64_t block, wd_dtype dtype, const __m256* inputs, Sums& slice) {
    WD_UNROLLED(int r = 0; r < Rows; ++r) {
      if constexpr (kHasStepBlocks) {
        __builtin_prefetch(rows[r].codes(step) + kPrefetchBytes);
        rows[r].enter_block(block);
        const Widener<Codec, 1> weights(rows + r, step, {});
        LaneSums<1, Inputs> sums;
        sums.clear();
        WD_UNROLLED(int part = 0; part < kParts; ++part) sums.add(0, weights.part(0, part), inputs + part * Inputs);
        slice.add(r, rows[r].scale(dtype, block), sums.lanes[0]);
      }
    }
  }

  WD_AVX2_INLINE void add_stretch(const Stretch& stretch, __m128* dots) {
    const Matrix& matrix = stretch.tile.matrix;
    const Span steps = stretch.steps;
    const __m256* inputs = stretch.inputs;
    const wd_dtype dtype = scale_dtype_of<Codec>(matrix);
    const int block_steps = (1 << matrix.block_columns_log2) / kStep;
    Staged stages[2];
    if constexpr (Weights::kStagesAhead) stage(steps.begin, stages[0]);
    for (int64_t step = steps.begin; step < steps.end;) {
      const int slice_end = std::min<int>(steps.end, step + kSliceSteps);
      Sums slice;
      slice.clear();
      Run run = run_from<Codec>(matrix, stretch.first_column, step, slice_end);
      if (kHasStepBlocks && block_steps == 1) {
        for (int64_t block = run.block; step < slice_end; ++step, inputs += kParts * Inputs) {
          add_block(step, block++, dtype, inputs, slice);
        }
      } else {
        do {
          Sums sums;
          sums.clear();
          WD_UNROLLED(int r = 0; r < Rows; ++r) rows[r].enter_block(run.block);
          for (; step + kUnrolled <= run.end; step += kUnrolled, inputs += kUnrolled * kParts * Inputs) {
            add_steps<kUnrolled>(step, steps.end - 1, stages, inputs, sums);
          }
          for (; kUnrolled > 1 && step < run.end; ++step, inputs += kParts * Inputs) {
            add_steps<1>(step, steps.end - 1, stages, inputs, sums);
          }
          if constexpr (kScalesSums<Codec>) {
            WD_UNROLLED(int r = 0; r < Rows; ++r) slice.add(r, rows[r].scale(dtype, run.block), sums.lanes[r]);
            run = {run.block + 1, std::min(slice_end, run.end + block_steps)};
          } else {
            slice = sums;
          }
        } while (kScalesSums<Codec> && step < slice_end);
      }
      WD_UNROLLED(int i = 0; i < Inputs; ++i) dots[i] += slice.sums(i) * Weights::kGain;
    }
  }
};

// Takes rows that lie far apart, since memory gives a few long runs faster than it gives neighbouring rows. Returns
// whether it saw a NaN code.
template <class Codec, int Inputs>
WD_AVX2 bool stream_rows(const Stretch& stretch, Dots& dots) {
  constexpr int kRows = streams_for(Inputs);
  const Tile& tile = stretch.tile;
  const int apart = (tile.rows.end - tile.rows.begin) / kRows;
  RowStreams<Codec, kRows, Inputs> streams;
  WD_UNROLLED(int r = 0; r < kRows; ++r) {
    streams.rows[r].start(tile.matrix, tile.expert, tile.rows.begin + r * apart, stretch.first_column);
  }
  for (int row = 0; row < apart; ++row) {
    __m128 sums[Inputs];
    WD_UNROLLED(int i = 0; i < Inputs; ++i) {
      const auto dot = [&](int r) { return dots[i][row + r % kRows * apart]; };
      sums[i] = _mm_setr_ps(dot(0), dot(1), dot(2), dot(3));
    }
    streams.add_stretch(stretch, sums);
    WD_UNROLLED(int r = 0; r < kRows; ++r) {
      streams.rows[r].advance(tile.matrix, tile.expert, tile.rows.begin + row + 1 + r * apart);
    }
    WD_UNROLLED(int r = 0; r < kRows; ++r) {
      WD_UNROLLED(int i = 0; i < Inputs; ++i) dots[i][row + r * apart] = sums[i][r];
    }
  }
  return streams.lookout.saw_nan();
}

}  // namespace wd::cpu::avx2
