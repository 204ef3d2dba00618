// Reading a strip of a row: its codes, and the scale and zero point of each lane.
#pragma once

#include "cpu/avx512_widen.h"
#include "cpu/prefetch.h"

namespace wd::cpu::avx512 {

// Packed BF16 has one scale for a row, which multiplies the finished dot product.
template <class Codec>
constexpr bool kScalesLanes = Codec::kScaled && !Codec::kExceptions;

// Where a strip lies, which is the same in every row.
struct StripPlace {
  __m512i blocks;        // of each lane, from the strip's first
  __mmask16 has_blocks;  // a bit for each, so that no load passes the end of the scales
  int first_block;
  int first_byte;  // of the codes
  int bytes;
};

template <class Codec>
WD_AVX512_INLINE StripPlace place_of(const Matrix& matrix, int column) {
  using Element = typename Codec::Element;
  const int columns = std::min(kStripColumns, matrix.columns - column);
  const int first_block = matrix.block_column(column);
  const __m512i starts = _mm512_add_epi32(_mm512_slli_epi32(load_512(&kLaneOrder<Element>), 4),
                                          _mm512_set1_epi32(column + matrix.column_offset));
  const __m512i blocks = _mm512_srlv_epi32(starts, _mm512_set1_epi32(matrix.block_columns_log2));
  return {_mm512_sub_epi32(blocks, _mm512_set1_epi32(first_block)),
          static_cast<__mmask16>(first_bytes(matrix.block_column(column + columns - 1) + 1 - first_block)), first_block,
          column / kOctet * Element::kBits, columns / kOctet * Element::kBits};
}

template <class Codec>
class RowReader {
 public:
  static constexpr int kVectors = Codec::Element::kBits / 2;

  void start(const Matrix& matrix, int expert, uint32_t row) {
    codes_ = matrix.weights.at(expert, row);
    if constexpr (kScalesLanes<Codec>) scales_ = matrix.scale_row(expert, row);
    if constexpr (Codec::kZeroPoints) {
      zero_points_ = matrix.zero_points.at(expert, row / 8);
      nibble_ = row % 8;
    }
  }

  // Moves on to `row` from the one before.
  void advance(const Matrix& matrix, int expert, int row) {
    codes_ += matrix.weights.row_stride;
    if constexpr (kScalesLanes<Codec>) {
      scales_ = Codec::kSpan <= 32 ? scales_ + matrix.scales.row_stride : matrix.scale_row(expert, row);
    }
    if constexpr (Codec::kZeroPoints) {
      nibble_ = (nibble_ + 1) % 8;
      zero_points_ += nibble_ == 0 ? matrix.zero_points.row_stride : 0;
    }
  }

  [[gnu::always_inline]] void prefetch(const StripPlace& place, int64_t bytes_ahead) const {
    WD_EACH(int line = 0; line < kVectors; ++line) {
      __builtin_prefetch(codes_ + place.first_byte + bytes_ahead + line * kLineBytes);
    }
  }

  [[gnu::always_inline]] void prefetch_scales() const {
    if constexpr (kScalesLanes<Codec>) __builtin_prefetch(scales_ + 4 * kLineBytes);
    if constexpr (Codec::kSpan == kLaneColumns) __builtin_prefetch(scales_ + 5 * kLineBytes);
    if constexpr (Codec::kZeroPoints) __builtin_prefetch(zero_points_ + kLineBytes + nibble_ * kLineBytes / 4);
  }

  WD_AVX512_INLINE void widen(const StripPlace& place, Strip& weights) const {
    __m512i vectors[kVectors];
    load_vectors(codes_ + place.first_byte, place.bytes, vectors);
    Widener<Codec>::widen(vectors, zero_points(place), weights);
  }

  [[nodiscard]] WD_AVX512_INLINE __m512 scales(const StripPlace& place, wd_dtype dtype) const {
    const __m512 of_blocks = block_scales(place.first_block, place.has_blocks, dtype);
    return Codec::kSpan == kLaneColumns ? of_blocks : _mm512_permutexvar_ps(place.blocks, of_blocks);
  }

 private:
  [[nodiscard]] WD_AVX512_INLINE __m512 block_scales(int64_t first, __mmask16 wanted, wd_dtype dtype) const {
    if (dtype == WD_F32) return _mm512_maskz_loadu_ps(wanted, scales_ + 4 * first);
    if (dtype == WD_E8M0) {
      const __m512i bits = _mm512_slli_epi32(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(wanted, scales_ + first)), 23);
      const __m512 powers = _mm512_castsi512_ps(_mm512_max_epi32(bits, _mm512_set1_epi32(0x00400000)));
      return _mm512_fmadd_ps(powers, __m512{}, powers);  // turns infinity into NaN
    }
    if (Codec::kScaleDtype == WD_E4M3) {
      const __m256i codes = _mm256_cvtepi8_epi16(_mm_maskz_loadu_epi8(wanted, scales_ + first));
      const __m256i fields = _mm256_slli_epi16(codes, 7) & _mm256_set1_epi16(static_cast<int16_t>(0xbf80));
      // Only NaN's code carries into the top bit of FP16's exponent, which then makes it NaN there too.
      const __m256i carries = _mm256_add_epi16(fields, _mm256_set1_epi16(0x0080)) & _mm256_set1_epi16(0x4000);
      return _mm512_cvtph_ps(fields | carries) * kE4m3Gain;
    }
    const __m256i words = _mm256_maskz_loadu_epi16(wanted, scales_ + 2 * first);
    if (dtype == WD_F16) return _mm512_cvtph_ps(words);
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(words), 16));
  }

  [[nodiscard]] WD_AVX512_INLINE __m512i zero_points(const StripPlace& place) const {
    if constexpr (!Codec::kZeroPoints) return __m512i{};
    const __m512i words = _mm512_maskz_loadu_epi32(place.has_blocks, zero_points_ + int64_t{4} * place.first_block);
    static constexpr auto kFirstBits =
        table_of<8>([](int nibble) { return 0x2020202000000000 + 0x0404040404040404 * nibble; });
    const __m512i places = _mm512_set1_epi64(kFirstBits[nibble_]);
    return _mm512_multishift_epi64_epi8(places, _mm512_permutexvar_epi32(place.blocks, words)) & words_of(0x0f0f);
  }

  const uint8_t* codes_ = nullptr;
  const uint8_t* scales_ = nullptr;
  const uint8_t* zero_points_ = nullptr;
  size_t nibble_ = 0;  // of the row's zero point, in each word
};

}  // namespace wd::cpu::avx512
