#ifdef __x86_64__

#include "cpu/avx2_widen.h"
#include "cpu/portable.h"
#include "format/formats.h"

namespace wd::cpu::avx2 {
namespace {

// Leaves the nearest BF16 number in the upper half of each lane.
WD_AVX2_INLINE __m256i rounded(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_srli_epi32(bits, 16) & _mm256_set1_epi32(1);
  return _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
}

WD_AVX2_INLINE __m256i as_pairs(__m256 even, __m256 odd) {
  return _mm256_blend_epi16(_mm256_srli_epi32(rounded(even), 16), rounded(odd), 0xaa);
}

// Half a step's BF16 numbers in the order of their columns, from a widener's parts.
template <class Element>
WD_AVX2_INLINE __m256i in_order(const __m256 (&parts)[kParts], int half) {
  const __m256 first = parts[2 * half];
  const __m256 second = parts[2 * half + 1];
  if constexpr (std::is_same_v<Element, Uint4Element>) {
    const __m256i low = _mm256_unpacklo_epi32(as_pairs(parts[0], parts[1]), as_pairs(parts[2], parts[3]));
    const __m256i high = _mm256_unpackhi_epi32(as_pairs(parts[0], parts[1]), as_pairs(parts[2], parts[3]));
    return half == 0 ? _mm256_permute2x128_si256(low, high, 0x20) : _mm256_permute2x128_si256(low, high, 0x31);
  } else if constexpr (std::is_same_v<Element, E2m1Element>) {
    const __m256i pairs =
        as_pairs(_mm256_permute2f128_ps(first, second, 0x20), _mm256_permute2f128_ps(first, second, 0x31));
    return _mm256_permutevar8x32_epi32(pairs, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  } else {
    return as_pairs(first, second);
  }
}

template <class Codec>
WD_AVX2 void dequantize_row(const QuantizeJob& job, int dense_expert, int row) {
  const Matrix matrix = job.matrix;  // a copy, which the stores below cannot alias
  const Span columns = vector_columns<Codec>(matrix);
  const float global_scale = matrix.global_scale(job.first_expert + dense_expert);
  const uint8_t* target = job.dense.at(dense_expert, row);
  RowReader<Codec> reader;
  reader.start(matrix, job.first_expert + dense_expert, row, columns.begin);
  using Weights = Widener<Codec, 1>;
  typename Weights::Staged staged;
  NanLookout<typename Codec::Element> lookout;
  __m256 nans{};
  for (int column = columns.begin, step = 0; column < columns.end; column += kStep, ++step) {
    const int block = matrix.block_column(column);
    const __m256 scale = kScalesSums<Codec> ? reader.scale(scale_dtype_of<Codec>(matrix), block) : _mm256_set1_ps(1);
    reader.enter_block(block);
    Weights::stage(&reader, step, staged, lookout);
    const Weights weights(&reader, step, staged);
    __m256 parts[kParts];
    WD_UNROLLED(int part = 0; part < kParts; ++part)
    parts[part] = weights.part(0, part) * weights.kGain * scale * global_scale;
    WD_UNROLLED(int half = 0; half < 2; ++half) {
      nans = _mm256_or_ps(nans, _mm256_cmp_ps(parts[2 * half], parts[2 * half + 1], _CMP_UNORD_Q));
      store_256(octet_address<16>(target, column + half * kStep / 2), in_order<typename Codec::Element>(parts, half));
    }
  }
  // NaN is rare, so a row that has one is simply done again.
  const bool redo = lookout.saw_nan() || _mm256_movemask_ps(nans) != 0;
  dequantize_columns(job, dense_expert, row, {0, redo ? columns.end : columns.begin});
  dequantize_columns(job, dense_expert, row, {columns.end, matrix.columns});
}

}  // namespace

decltype(Kernels::dequantize_row) dequantize_row_for(wd_format format) {
  decltype(Kernels::dequantize_row) found = nullptr;
  with_checkpoint_codec(format, [&]<class Codec>(Codec) { found = dequantize_row<Codec>; });
  return found;
}

}  // namespace wd::cpu::avx2

#endif  // __x86_64__
