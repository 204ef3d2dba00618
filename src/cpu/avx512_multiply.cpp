// A tile's dot products. The inputs are arranged on the stack, as many columns at a time as fit.
//
// The BF16 dot product takes subnormal operands and results for zero. Wherever that could show, AVX2 redoes the work.
#ifdef __x86_64__

#include <cmath>

#include "cpu/avx512_panel.h"
#include "cpu/avx512_stream.h"
#include "cpu/portable.h"
#include "format/formats.h"

namespace wd::cpu::avx512 {
namespace {

constexpr int kMostStrips = 32;  // of a stretch

// The range of an input's sizes, as BF16 bits.
struct Sizes {
  uint16_t under_least = UINT16_MAX;  // one less than the least that is not zero
  uint16_t largest = 0;

  // A code's last place is at least 2^-21, so nothing that it makes with 2^-98 or more is subnormal.
  [[nodiscard]] bool has_tiny() const { return under_least < bf16_bits(0x1p-98F) - 1; }
};

WD_AVX512_INLINE uint16_t least_of(__m512i words) {
  const __m256i halves = _mm256_min_epu16(_mm512_castsi512_si256(words), _mm512_extracti64x4_epi64(words, 1));
  const __m128i quarters = _mm_min_epu16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  return static_cast<uint16_t>(_mm_cvtsi128_si32(_mm_minpos_epu16(quarters)));
}

// `later` is another input, to ask for meanwhile.
template <class Codec>
WD_AVX512 void arrange_input(const uint16_t* x, Span columns, Strip* target, int stride, Sizes& sizes,
                             const uint16_t* later) {
  __m512i under_least = words_of(sizes.under_least);
  __m512i largest = words_of(sizes.largest);
  for (int column = columns.begin; column < columns.end; column += kStripColumns, target += stride) {
    WD_EACH(int line = 0; line < kParts; ++line) __builtin_prefetch(later + column + line * kLineBytes / 2);
    Strip strip;
    load_vectors(x + column, 2 * std::min(kStripColumns, columns.end - column), strip.parts);
    Widener<Codec>::arrange(strip);
    WD_EACH(int part = 0; part < kParts; ++part) {
      const __m512i size = strip.parts[part] & words_of(0x7fff);
      under_least = _mm512_min_epu16(under_least, _mm512_sub_epi16(size, words_of(1)));
      if constexpr (!Codec::kScaled) largest = _mm512_max_epu16(largest, size);
      target->parts[part] = strip.parts[part];
    }
  }
  sizes = {least_of(under_least), static_cast<uint16_t>(~least_of(~largest))};
}

// Not inlined, so that its stack is free again for the AVX2 kernel.
template <class Codec>
WD_AVX512 [[gnu::noinline]] void multiply_from(const Tile& tile, int first_column, Dots& dots, Sizes* sizes) {
  const int count = static_cast<int>(tile.inputs.size());
  if (count <= 2) prefetch_starts<Codec>(tile, kRowGroup);
  const auto loop = count == 1 ? stream_rows<Codec, 1> : count == 2 ? stream_rows<Codec, 2> : multiply_panels<Codec>;
  const int width = std::min(kMostStrips, kMaxTileInputs / count * kSliceStrips) * kStripColumns;
  Strip inputs[kMaxTileInputs * kSliceStrips];
  StripPlace places[kMostStrips];
  for (int input = 0; input < count; ++input) dots[input].fill(0);
  for (int begin = first_column; begin < tile.matrix.columns; begin += width) {
    const Span columns{begin, std::min(tile.matrix.columns, begin + width)};
    const int strips = ceil_div(columns.end - begin, kStripColumns);
    for (int strip = 0; strip < strips; ++strip) {
      places[strip] = place_of<Codec>(tile.matrix, begin + strip * kStripColumns);
    }
    for (int input = 0; input < count; ++input) {
      const int first = input / kInputGroup * kInputGroup;
      arrange_input<Codec>(tile.inputs[input], columns, inputs + first * strips + (input - first),
                           std::min(kInputGroup, count - first), sizes[input],
                           tile.inputs[std::min(input + 2, count - 1)]);
    }
    loop({tile, std::span(places, strips), inputs}, dots);
  }
}

template <class Codec>
WD_AVX512_INLINE void scale_rows(const Tile& tile, Dots& dots) {
  Dots::value_type scales{};
  for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
    scales[row - tile.rows.begin] = scale_at<Codec>(tile.matrix, tile.expert, row, 0);
  }
  for (size_t input = 0; input < tile.inputs.size(); ++input) {
    for (int row = 0; row < kMaxTileRows; ++row) dots[input][row] *= scales[row];
  }
}

// BF16 weights may be subnormal themselves, or make subnormal sums. Each column then loses under 2^-126 of its input,
// and 2^-126 besides. That is far below the last place of a dot product of this size or more.
float least_trusted(Sizes sizes, int columns) {
  return sizes.largest == 0 ? 0 : (bf16_to_float(sizes.largest) + 1) * 0x1p-98F * static_cast<float>(columns);
}

WD_AVX512_INLINE bool has_less(const float* dots, int count, float bound) {
  __mmask16 found = 0;
  for (int i = 0; i < count; i += kLanes) {
    const auto wanted = static_cast<__mmask16>(first_bytes(count - i));
    const __m512 sizes = _mm512_abs_ps(_mm512_maskz_loadu_ps(wanted, dots + i));
    found |= _mm512_mask_cmp_ps_mask(wanted, sizes, _mm512_set1_ps(bound), _CMP_NGE_UQ);
  }
  return found != 0;
}

// Replaces only the dot products that fail their input's bound, so that the choice depends on no other row or input.
// None passes a bound of NaN.
[[gnu::noinline]] void redo(const Tile& tile, std::span<const int> which, const float* bounds, Dots& dots) {
  Inputs inputs;
  for (size_t i = 0; i < which.size(); ++i) inputs[i] = tile.inputs[which[i]];
  Dots again;
  avx2::multiply_for(tile.format)({tile.format, tile.matrix, tile.expert, tile.rows, {inputs.data(), which.size()}},
                                  again);
  for (size_t i = 0; i < which.size(); ++i) {
    for (int row = 0; row < tile.rows.end - tile.rows.begin; ++row) {
      float& dot = dots[which[i]][row];
      if (!(std::abs(dot) >= bounds[which[i]])) dot = again[i][row];
    }
  }
}

template <class Codec>
WD_AVX512 void multiply(const Tile& tile, Dots& dots) {
  const Matrix& matrix = tile.matrix;
  // No lane may lie astride two scale blocks.
  const int head = std::min(matrix.columns, round_up(matrix.column_offset, kLaneColumns) - matrix.column_offset);
  const int first_column = kScalesLanes<Codec> ? head : 0;
  Sizes sizes[kMaxTileInputs];
  multiply_from<Codec>(tile, first_column, dots, sizes);
  add_columns(tile, tile.rows, {0, first_column}, dots);
  if constexpr (Codec::kExceptions) {
    scale_rows<Codec>(tile, dots);
    add_exceptions(tile, dots);
  }

  float bounds[kMaxTileInputs];
  int doubtful[kMaxTileInputs];
  size_t count = 0;
  for (int input = 0; input < std::ssize(tile.inputs); ++input) {
    if (Codec::kScaled && !sizes[input].has_tiny()) continue;
    bounds[input] = sizes[input].has_tiny() ? kNan : least_trusted(sizes[input], matrix.columns);
    if (has_less(dots[input].data(), tile.rows.end - tile.rows.begin, bounds[input])) doubtful[count++] = input;
  }
  if (count > 0) redo(tile, {doubtful, count}, bounds, dots);
}

}  // namespace

decltype(Kernels::multiply) multiply_for(wd_format format) {
  decltype(Kernels::multiply) found = nullptr;
  with_codec(format, [&]<class Codec>(Codec) { found = multiply<Codec>; });
  return found;
}

}  // namespace wd::cpu::avx512

#endif  // __x86_64__
