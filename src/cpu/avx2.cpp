// dots[input][row] = sum over spans of scale * (codes . input), in eight FP32 lanes that are added at the row's end.
// A scale multiplies a partial sum, not a weight, so that the largest scales do not overflow on their own.
//
// A tile is cut into four quarters, and a group of rows is one from each. Memory is thus read as four long runs, which
// the hardware fetches half as fast again as four neighbouring rows.
#ifdef __x86_64__

#include <algorithm>
#include <limits>
#include <utility>

#include "cpu/avx2_widen.h"
#include "cpu/portable.h"
#include "format/formats.h"

namespace wd::cpu {
namespace avx2 {

const ByteTables& byte_tables() {
  // One for each thread, since a fork can leave a shared static's guard locked.
  thread_local const ByteTables kTables = [] {
    ByteTables tables{};
    for (uint32_t code = 0; code < 256; ++code) {
      tables.e8m0[code] = decode_bits(code, WD_E8M0);
      tables.e4m3[code] = decode_bits(code, WD_E4M3);
      tables.uint4[code % 16] = Uint4Element::decode(code % 16);
    }
    return tables;
  }();
  return kTables;
}

namespace {

constexpr int kInputGroup = 4;
constexpr int kPrefetchBytes = 512;

int quarter_of(const Tile& tile) { return (tile.rows.end - tile.rows.begin) / kRowGroup; }

// The whole steps of a row, placed so that none lies astride two scale blocks.
template <class Codec>
Span vector_columns(const Matrix& matrix) {
  constexpr int kAlignment = std::clamp(Codec::kSpan, 1, kStep);
  const int begin = std::min(matrix.columns, round_up(matrix.column_offset, kAlignment) - matrix.column_offset);
  return {begin, begin + (matrix.columns - begin) / kStep * kStep};
}

WD_AVX2_INLINE float sum_of_lanes(__m256 lanes) {
  const __m128 four = _mm256_castps256_ps128(lanes) + _mm256_extractf128_ps(lanes, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}

#define WD_UNROLLED _Pragma("GCC unroll 4") for

// NaN is rare, so the rows of a block that has one are simply searched again.
template <class Codec>
WD_AVX2 void spoil_if_nan(const Tile& tile, int row, Span inputs, Dots& dots) {
  const Span columns = vector_columns<Codec>(tile.matrix);
  RowReader<Codec> reader;
  reader.start(tile.matrix, tile.expert, row);
  NanLookout<typename Codec::Element> lookout;
  for (int column = columns.begin; column < columns.end; column += kStep) lookout.look_at(reader.codes(column));
  if (!lookout.saw_nan()) return;
  for (int i = inputs.begin; i < inputs.end; ++i)
    dots[i][row - tile.rows.begin] = std::numeric_limits<float>::quiet_NaN();
}

// Rows x Inputs dot products, in registers.
template <class Codec, int Rows, int Inputs>
struct DotBlock {
  using Weights = Widener<typename Codec::Element>;

  RowReader<Codec> rows[Rows];
  const uint16_t* inputs[Inputs];
  NanLookout<typename Codec::Element> lookout;  // one for all rows, to save registers
  __m256 partial[Rows][Inputs];                 // not yet scaled
  __m256 sums[Rows][Inputs];

  WD_AVX2_INLINE void load(int64_t column, Weights* weights) {
    WD_UNROLLED(int r = 0; r < Rows; ++r) {
      __builtin_prefetch(rows[r].codes(column) + kPrefetchBytes);
      lookout.look_at(rows[r].codes(column));
      weights[r].load(rows[r].codes(column));
    }
  }

  WD_AVX2_INLINE void add_part(const ByteTables& tables, const Weights* weights, int64_t column, int block, int part,
                               bool afresh) {
    WD_UNROLLED(int r = 0; r < Rows; ++r) {
      const __m256 weight = weights[r].part(part, rows[r].zero_point(tables, block));
      WD_UNROLLED(int i = 0; i < Inputs; ++i) {
        Widener<Bf16Element> input;
        input.load(inputs[i] + column);
        partial[r][i] = afresh ? weight * input.part(part) : _mm256_fmadd_ps(weight, input.part(part), partial[r][i]);
      }
    }
  }

  WD_AVX2_INLINE void add_scaled(const ByteTables& tables, wd_dtype scale_dtype, int block) {
    WD_UNROLLED(int r = 0; r < Rows; ++r) {
      const __m256 scale = rows[r].scale(tables, scale_dtype, block);
      WD_UNROLLED(int i = 0; i < Inputs; ++i) {
        sums[r][i] = _mm256_fmadd_ps(partial[r][i], scale, sums[r][i]);
        partial[r][i] = __m256{};
      }
    }
  }

  WD_AVX2_INLINE void add_step(const Matrix& matrix, const ByteTables& tables, const Weights* weights, int64_t column,
                               bool last) {
    constexpr bool kLongSpans = Codec::kSpan > kStep;  // then one scale serves several steps
    constexpr int kPartsAScale = RowReader<Codec>::kSplitSteps ? kParts / 2 : kParts;
    const wd_dtype scale_dtype = scale_dtype_of<Codec>(matrix);
    const int block = matrix.block_column(static_cast<int>(column));
    // Parts are the outer loop, so that neighbouring instructions do not wait for each other.
    WD_UNROLLED(int part = 0; part < kParts; ++part) {
      add_part(tables, weights, column, block, part, !kLongSpans && part % kPartsAScale == 0);
      if (!kLongSpans && (part + 1) % kPartsAScale == 0) add_scaled(tables, scale_dtype, block + part / kPartsAScale);
    }
    if constexpr (kLongSpans) {
      if (last || (column + kStep + matrix.column_offset) % Codec::kSpan == 0) add_scaled(tables, scale_dtype, block);
    }
  }

  WD_AVX2_INLINE void add_steps(const Matrix& matrix, const ByteTables& tables) {
    const Span columns = vector_columns<Codec>(matrix);
    if (columns.begin == columns.end) return;
    Weights stages[2][Rows];
    Weights* weights = stages[0];
    if constexpr (Weights::kLoadsAhead) {
      Weights* next = stages[1];
      int64_t column = columns.begin;
      load(column, weights);
      for (; column + kStep < columns.end; column += kStep) {
        load(column + kStep, next);
        add_step(matrix, tables, weights, column, false);
        std::swap(weights, next);
      }
      add_step(matrix, tables, weights, column, true);
    } else {
      for (int64_t column = columns.begin; column < columns.end; column += kStep) {
        load(column, weights);
        add_step(matrix, tables, weights, column, column + kStep == columns.end);
      }
    }
  }
};

template <class Codec, int Rows, int Inputs>
WD_AVX2 void multiply_block(const Tile& tile, const ByteTables& tables, int first_row, int first_input, Dots& dots) {
  const Matrix matrix = tile.matrix;  // a copy, which the wideners' stores cannot alias
  const int quarter = quarter_of(tile);
  DotBlock<Codec, Rows, Inputs> block{};
  WD_UNROLLED(int r = 0; r < Rows; ++r) block.rows[r].start(matrix, tile.expert, first_row + r * quarter);
  WD_UNROLLED(int i = 0; i < Inputs; ++i) block.inputs[i] = tile.inputs[first_input + i];
  block.add_steps(matrix, tables);
  WD_UNROLLED(int r = 0; r < Rows; ++r) {
    WD_UNROLLED(int i = 0; i < Inputs; ++i) {
      dots[first_input + i][first_row + r * quarter - tile.rows.begin] =
          sum_of_lanes(block.sums[r][i]) * Widener<typename Codec::Element>::kGain;
    }
  }
  if (!block.lookout.saw_nan()) return;
  for (int r = 0; r < Rows; ++r)
    spoil_if_nan<Codec>(tile, first_row + r * quarter, {first_input, first_input + Inputs}, dots);
}

template <class Codec, int Inputs>
void multiply_group(const Tile& tile, const ByteTables& tables, int first_row, int first_input, Dots& dots) {
  constexpr int kRows = kRowGroup / Inputs;
  for (int row = first_row; row < tile.rows.end; row += kRows * quarter_of(tile)) {
    multiply_block<Codec, kRows, Inputs>(tile, tables, row, first_input, dots);
  }
}

// A group of rows comes from memory for its first inputs, and from the cache for the rest.
template <class Codec>
void multiply(const Tile& tile, Dots& dots) {
  constexpr std::array kByInputs{multiply_group<Codec, 1>, multiply_group<Codec, 2>, multiply_group<Codec, 3>,
                                 multiply_group<Codec, kInputGroup>};
  const ByteTables& tables = byte_tables();
  const int inputs = static_cast<int>(tile.inputs.size());
  for (int row = tile.rows.begin; row < tile.rows.begin + quarter_of(tile); ++row) {
    for (int input = 0; input < inputs; input += kInputGroup) {
      kByInputs[std::min(kInputGroup, inputs - input) - 1](tile, tables, row, input, dots);
    }
  }
  const Span done = vector_columns<Codec>(tile.matrix);
  add_columns(tile, {0, done.begin}, dots);
  add_columns(tile, {done.end, tile.matrix.columns}, dots);
  add_exceptions(tile, dots);
}

// Leaves the nearest BF16 number in the upper half of each lane.
WD_AVX2_INLINE __m256i rounded(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_srli_epi32(bits, 16) & _mm256_set1_epi32(1);
  return _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
}

template <class Codec>
WD_AVX2 void dequantize_row(const QuantizeJob& job, int dense_expert, int row) {
  using Reader = RowReader<Codec>;
  const Matrix matrix = job.matrix;  // a copy, which the stores below cannot alias
  const ByteTables& tables = byte_tables();
  const Span columns = vector_columns<Codec>(matrix);
  const float global_scale = matrix.global_scale(job.first_expert + dense_expert);
  const uint8_t* target = job.dense.at(dense_expert, row);
  Reader reader;
  reader.start(matrix, job.first_expert + dense_expert, row);
  Widener<typename Codec::Element> weights;
  NanLookout<typename Codec::Element> lookout;
  __m256 nans{};
  for (int column = columns.begin; column < columns.end; column += kStep) {
    lookout.look_at(reader.codes(column));
    weights.load(reader.codes(column));
    WD_UNROLLED(int half = 0; half < 2; ++half) {
      const int block = matrix.block_column(column) + (Reader::kSplitSteps ? half : 0);
      const __m256 scale = reader.scale(tables, scale_dtype_of<Codec>(matrix), block);
      const __m256 zero_point = reader.zero_point(tables, block);
      const __m256 even = weights.part(2 * half, zero_point) * weights.kGain * scale * global_scale;
      const __m256 odd = weights.part(2 * half + 1, zero_point) * weights.kGain * scale * global_scale;
      nans = _mm256_or_ps(nans, _mm256_cmp_ps(even, odd, _CMP_UNORD_Q));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(octet_address<16>(target, column)) + half,
                          _mm256_blend_epi16(_mm256_srli_epi32(rounded(even), 16), rounded(odd), 0xaa));
    }
  }
  // NaN is rare, so a row that has one is simply done again.
  const bool redo = lookout.saw_nan() || _mm256_movemask_ps(nans) != 0;
  dequantize_columns(job, dense_expert, row, {0, redo ? columns.end : columns.begin});
  dequantize_columns(job, dense_expert, row, {columns.end, matrix.columns});
}

}  // namespace
}  // namespace avx2

Kernels avx2_kernels(wd_format format) {
  Kernels kernels{};
  with_codec(format, [&]<class Codec>(Codec) { kernels.multiply = avx2::multiply<Codec>; });
  with_checkpoint_codec(format, [&]<class Codec>(Codec) { kernels.dequantize_row = avx2::dequantize_row<Codec>; });
  return kernels;
}

}  // namespace wd::cpu

#endif  // __x86_64__
