// dots[input][row] = sum over steps of scale * (codes . input), in eight FP32 lanes that are added at the row's end.
// A scale multiplies a partial sum, not a weight, so that the largest scales do not overflow on their own.
//
// A tile is cut into four quarters, and a group of rows is one from each. Memory is thus read as four long runs, which
// the hardware fetches half as fast again as four neighbouring rows.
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

// Rows x Inputs dot products, in registers.
template <class Codec, int Rows, int Inputs>
WD_AVX2 void multiply_block(const Tile& tile, const ByteTables& tables, int first_row, int first_input, Dots& dots) {
  constexpr int kPartsAScale = RowReader<Codec>::kSplitSteps ? kParts / 2 : kParts;
  const Matrix& matrix = tile.matrix;
  const Span columns = vector_columns<Codec>(matrix);
  const wd_dtype scale_dtype = scale_dtype_of<Codec>(matrix);
  const int quarter = quarter_of(tile);
  RowReader<Codec> rows[Rows];
  Widener<typename Codec::Element> weights[Rows];
  Widener<Bf16Element> inputs[Inputs];
  __m256 sums[Rows][Inputs] = {};
  WD_UNROLLED(int r = 0; r < Rows; ++r) rows[r].start(matrix, tile.expert, first_row + r * quarter);

  for (int64_t column = columns.begin; column < columns.end; column += kStep) {
    const int block = matrix.block_column(static_cast<int>(column));
    WD_UNROLLED(int i = 0; i < Inputs; ++i) inputs[i].load(tile.inputs[first_input + i] + column);
    WD_UNROLLED(int r = 0; r < Rows; ++r) {
      __builtin_prefetch(rows[r].codes(column) + kPrefetchBytes);
      weights[r].load(rows[r].codes(column));
    }
    // Parts are the outer loop, so that neighbouring instructions do not wait for each other.
    __m256 partial[Rows][Inputs];
    WD_UNROLLED(int part = 0; part < kParts; ++part) {
      WD_UNROLLED(int r = 0; r < Rows; ++r) {
        const __m256 weight = weights[r].part(part, rows[r].zero_point(tables, block));
        WD_UNROLLED(int i = 0; i < Inputs; ++i) {
          const __m256 x = inputs[i].part(part);
          partial[r][i] = part % kPartsAScale == 0 ? weight * x : _mm256_fmadd_ps(weight, x, partial[r][i]);
        }
      }
      if ((part + 1) % kPartsAScale != 0) continue;
      WD_UNROLLED(int r = 0; r < Rows; ++r) {
        const __m256 scale = rows[r].scale(tables, scale_dtype, block + part / kPartsAScale);
        WD_UNROLLED(int i = 0; i < Inputs; ++i) sums[r][i] = _mm256_fmadd_ps(partial[r][i], scale, sums[r][i]);
      }
    }
  }

  WD_UNROLLED(int r = 0; r < Rows; ++r) {
    const float gain = weights[r].saw_nan() ? std::numeric_limits<float>::quiet_NaN() : weights[r].kGain;
    WD_UNROLLED(int i = 0; i < Inputs; ++i) {
      dots[first_input + i][first_row + r * quarter - tile.rows.begin] = sum_of_lanes(sums[r][i]) * gain;
    }
  }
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
  __m256 nans{};
  for (int column = columns.begin; column < columns.end; column += kStep) {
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
  const bool redo = weights.saw_nan() || _mm256_movemask_ps(nans) != 0;
  dequantize_columns(job, dense_expert, row, {0, redo ? columns.end : columns.begin});
  dequantize_columns(job, dense_expert, row, {columns.end, matrix.columns});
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
