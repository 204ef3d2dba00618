// dots[input][row] = sum over steps of scale * (codes . input), in eight FP32 lanes that are added at the row's end.
// A scale multiplies a partial sum, not a weight, so that the largest scales do not overflow on their own.
#ifdef __x86_64__

#include <algorithm>
#include <limits>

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

template <bool SplitSteps>
WD_AVX2_INLINE __m256 add_step(__m256 sum, const Step& weights, const Step& x, const StepScales& scales) {
  const __m256 first = _mm256_fmadd_ps(weights.part[1], x.part[1], weights.part[0] * x.part[0]);
  const __m256 third = SplitSteps ? weights.part[2] * x.part[2] : _mm256_fmadd_ps(weights.part[2], x.part[2], first);
  if (SplitSteps) sum = _mm256_fmadd_ps(first, scales.half[0], sum);
  return _mm256_fmadd_ps(_mm256_fmadd_ps(weights.part[3], x.part[3], third), scales.half[1], sum);
}

// Rows x Inputs dot products, in registers. While it works it fetches the codes that lie `ahead` bytes further on.
template <class Codec, int Rows, int Inputs>
WD_AVX2 void multiply_block(const Tile& tile, const ByteTables& tables, int first_row, int first_input, int64_t ahead,
                            Dots& dots) {
  using Reader = RowReader<Codec>;
  const Matrix& matrix = tile.matrix;
  const Span columns = vector_columns<Codec>(matrix);
  const wd_dtype scale_dtype = scale_dtype_of<Codec>(matrix);
  const uint16_t* const* inputs = &tile.inputs[first_input];
  Reader readers[Rows];
  __m256 sums[Rows][Inputs] = {};
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) readers[r].start(matrix, tile.expert, first_row + r);

  for (int64_t column = columns.begin; column < columns.end; column += kStep) {
    const int block = matrix.block_column(static_cast<int>(column));
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      __builtin_prefetch(readers[r].codes(column) + ahead);
      const StepScales scales = readers[r].scales(tables, scale_dtype, block);
      const Step weights = readers[r].widen(readers[r].codes(column), scales.zero_point);
#pragma GCC unroll 4
      for (int i = 0; i < Inputs; ++i) {
        sums[r][i] =
            add_step<Reader::kSplitSteps>(sums[r][i], weights, Widener<Bf16Element>::widen(inputs[i] + column), scales);
      }
    }
  }

#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) {
    const float gain = readers[r].saw_nan() ? std::numeric_limits<float>::quiet_NaN() : Reader::kGain;
#pragma GCC unroll 4
    for (int i = 0; i < Inputs; ++i) {
      dots[first_input + i][first_row + r - tile.rows.begin] = sum_of_lanes(sums[r][i]) * gain;
    }
  }
}

template <class Codec, int Inputs>
void multiply_group(const Tile& tile, const ByteTables& tables, int first_row, int first_input, Dots& dots) {
  constexpr int kRows = kRowGroup / Inputs;
  const int64_t ahead = first_row + kRowGroup < tile.matrix.rows ? kRowGroup * tile.matrix.weights.row_stride : 0;
  for (int row = first_row; row < first_row + kRowGroup; row += kRows) {
    multiply_block<Codec, kRows, Inputs>(tile, tables, row, first_input, ahead, dots);
  }
}

// A group of rows comes from memory for its first inputs, and from the cache for the rest.
template <class Codec>
void multiply(const Tile& tile, Dots& dots) {
  constexpr std::array kByInputs{multiply_group<Codec, 1>, multiply_group<Codec, 2>, multiply_group<Codec, 3>,
                                 multiply_group<Codec, kInputGroup>};
  const ByteTables& tables = byte_tables();
  const int inputs = static_cast<int>(tile.inputs.size());
  for (int row = tile.rows.begin; row < tile.rows.end; row += kRowGroup) {
    for (int input = 0; input < inputs; input += kInputGroup) {
      kByInputs[std::min(kInputGroup, inputs - input) - 1](tile, tables, row, input, dots);
    }
  }
  const Span done = vector_columns<Codec>(tile.matrix);
  if (done.begin > 0) add_columns<Codec>(tile, {0, done.begin}, dots);
  if (done.end < tile.matrix.columns) add_columns<Codec>(tile, {done.end, tile.matrix.columns}, dots);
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
  __m256 nans{};
  for (int column = columns.begin; column < columns.end; column += kStep) {
    const StepScales scales = reader.scales(tables, scale_dtype_of<Codec>(matrix), matrix.block_column(column));
    const Step weights = reader.widen(reader.codes(column), scales.zero_point);
#pragma GCC unroll 2
    for (size_t half = 0; half < 2; ++half) {
      const __m256 even = weights.part[2 * half] * Reader::kGain * scales.half[half] * global_scale;
      const __m256 odd = weights.part[2 * half + 1] * Reader::kGain * scales.half[half] * global_scale;
      nans = _mm256_or_ps(nans, _mm256_cmp_ps(even, odd, _CMP_UNORD_Q));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(octet_address<16>(target, column)) + half,
                          _mm256_blend_epi16(_mm256_srli_epi32(rounded(even), 16), rounded(odd), 0xaa));
    }
  }
  // NaN is rare, so a row that has one is simply done again.
  const bool redo = reader.saw_nan() || _mm256_movemask_ps(nans) != 0;
  dequantize_columns<Codec>(job, dense_expert, row, {0, redo ? columns.end : columns.begin});
  dequantize_columns<Codec>(job, dense_expert, row, {columns.end, matrix.columns});
}

}  // namespace
}  // namespace avx2

Kernels avx2_kernels(wd_format format) {
  Kernels kernels{};
  with_codec(format, [&]<class Codec>(Codec) { kernels = {avx2::multiply<Codec>, avx2::dequantize_row<Codec>}; });
  return kernels;
}

}  // namespace wd::cpu

#endif  // __x86_64__
