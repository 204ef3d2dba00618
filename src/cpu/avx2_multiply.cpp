// A tile's dot products. The inputs are widened to the stack, as many columns at a time as fit.
#ifdef __x86_64__

#include <cmath>

#include "cpu/avx2_panel.h"
#include "cpu/avx2_stream.h"
#include "cpu/portable.h"
#include "format/formats.h"

namespace wd::cpu::avx2 {
namespace {

template <class Codec>
WD_AVX2 void widen_inputs(std::span<const uint16_t* const> inputs, int group, Span columns, __m256* widened) {
  const int parts = (columns.end - columns.begin) / kStep * kParts;
  const int count = static_cast<int>(inputs.size());
  for (int input = 0; input < count; ++input) {
    const int first = input / group * group;
    const int64_t members = std::min(group, count - first);
    __m256* target = widened + first * parts + (input - first);
    const uint16_t* end = inputs[input] + columns.end;
    for (const uint16_t* x = inputs[input] + columns.begin; x < end; x += kStep, target += kParts * members) {
      __builtin_prefetch(x + kSliceSteps * kStep, 0, 2);
      __m256 values[kParts];
      WD_UNROLLED(int part = 0; part < kParts; ++part) values[part] = Widener<Codec, kRowGroup>::input_part(x, part);
      WD_UNROLLED(int part = 0; part < kParts; ++part) target[part * members] = values[part];
    }
  }
}

// Whether the vector loops misread the row: it has a NaN code, or a scale that they take for NaN.
template <class Codec>
WD_AVX2 bool is_unusual(const Tile& tile, int row, Span columns) {
  RowReader<Codec> reader;
  reader.start(tile.matrix, tile.expert, row, columns.begin);
  NanLookout<typename Codec::Element> lookout;
  for (int step = 0; step < (columns.end - columns.begin) / kStep; ++step) {
    lookout.look_at(reader.codes(step));
    if (Codec::kScaleDtype == WD_E8M0 && reader.scale_byte(step, 0) >= kHugeScale) return true;
  }
  return lookout.saw_nan();
}

// Such rows are rare, so the portable loops simply do them again.
template <class Codec>
void redo_unusual_rows(const Tile& tile, Span columns, bool saw_nan_code, Dots& dots) {
  constexpr bool kHasHugeScales = kScalesWeights<Codec> && Codec::kScaleDtype == WD_E8M0;
  if (!saw_nan_code && !kHasHugeScales) return;
  for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
    const int place = row - tile.rows.begin;
    if (!(saw_nan_code || std::isnan(dots[0][place])) || !is_unusual<Codec>(tile, row, columns)) continue;
    for (size_t input = 0; input < tile.inputs.size(); ++input) dots[input][place] = 0;
    add_columns(tile, {row, row + 1}, columns, dots);
  }
}

template <class Codec>
WD_AVX2 void multiply(const Tile& tile, Dots& dots) {
  constexpr std::array kStreamed{stream_rows<Codec, 1>, stream_rows<Codec, 2>, stream_rows<Codec, 3>,
                                 stream_rows<Codec, 4>};
  const Span columns = vector_columns<Codec>(tile.matrix);
  const int steps = (columns.end - columns.begin) / kStep;
  const int count = static_cast<int>(tile.inputs.size());
  const bool few = count <= std::ssize(kStreamed);
  const int stretch_steps = few ? kMaxTileInputs / count * kSliceSteps : kSliceSteps;
  if (few) prefetch_starts<Codec>(tile, streams_for(count));
  __m256 inputs[kMaxTileInputs * kSliceSteps * kParts];
  for (int input = 0; input < count; ++input) dots[input].fill(0);
  bool saw_nan_code = false;
  for (int step = 0; step < steps; step += stretch_steps) {
    const int end = std::min(steps, step + stretch_steps);
    widen_inputs<Codec>(tile.inputs, few ? count : kInputGroup,
                        {columns.begin + step * kStep, columns.begin + end * kStep}, inputs);
    saw_nan_code |=
        (few ? kStreamed[count - 1] : multiply_panels<Codec>)({tile, columns.begin, {step, end}, inputs}, dots);
  }
  redo_unusual_rows<Codec>(tile, columns, saw_nan_code, dots);
  add_columns(tile, tile.rows, {0, columns.begin}, dots);
  add_columns(tile, tile.rows, {columns.end, tile.matrix.columns}, dots);
  if constexpr (Codec::kExceptions) add_exceptions(tile, dots);
}

}  // namespace

decltype(Kernels::multiply) multiply_for(wd_format format) {
  decltype(Kernels::multiply) found = nullptr;
  with_codec(format, [&]<class Codec>(Codec) { found = multiply<Codec>; });
  return found;
}

}  // namespace wd::cpu::avx2

#endif  // __x86_64__
