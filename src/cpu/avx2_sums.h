// The order in which the AVX2 loops add, which is the same for any number of inputs. A row is cut into slices. In a
// slice, eight FP32 lanes each add their columns in turn, and the lanes' sum is then added to the dot product.
#pragma once

#include "cpu/avx2_widen.h"
#include "cpu/prefetch.h"

namespace wd::cpu::avx2 {

constexpr int kSliceSteps = 16;

// Steps [begin, end) of the vector columns, with the tile's inputs widened.
struct Stretch {
  const Tile& tile;
  int first_column;  // of step 0
  Span steps;
  const __m256* inputs;  // in groups, each [step][part][input]
};

// Consecutive steps under one scale.
struct Run {
  int block;
  int end;
};

template <class Codec>
WD_AVX2_INLINE Run run_from(const Matrix& matrix, int first_column, int step, int slice_end) {
  if constexpr (!kScalesSums<Codec> || Codec::kExceptions) return {0, slice_end};
  const int start = first_column + matrix.column_offset;
  const int block = (start + step * kStep) >> matrix.block_columns_log2;
  const auto block_end = static_cast<uint32_t>(((block + 1) << matrix.block_columns_log2) - start);
  return {block, std::min<int>(slice_end, block_end / kStep)};
}

// The sums of four vectors' lanes.
WD_AVX2_INLINE __m128 sums_of_lanes(__m256 a, __m256 b, __m256 c, __m256 d) {
  const __m256 ab = _mm256_blend_ps(a, b, 0xaa) + _mm256_permute_ps(_mm256_blend_ps(b, a, 0xaa), 0xb1);
  const __m256 cd = _mm256_blend_ps(c, d, 0xaa) + _mm256_permute_ps(_mm256_blend_ps(d, c, 0xaa), 0xb1);
  const __m256 halves = _mm256_blend_ps(ab, cd, 0xcc) + _mm256_shuffle_ps(ab, cd, 0x4e);
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

// The lanes of Rows x Inputs dot products, in registers.
template <int Rows, int Inputs>
struct LaneSums {
  __m256 lanes[Rows][Inputs];

  WD_AVX2_INLINE void clear() {
    WD_UNROLLED(int r = 0; r < Rows; ++r) { WD_UNROLLED(int i = 0; i < Inputs; ++i) lanes[r][i] = __m256{}; }
  }
  WD_AVX2_INLINE void add(int r, __m256 weights, const __m256* inputs) {
    WD_UNROLLED(int i = 0; i < Inputs; ++i) lanes[r][i] = _mm256_fmadd_ps(weights, inputs[i], lanes[r][i]);
  }
  // Keeps the compiler from putting off the sums, and spilling what they would consume.
  WD_AVX2_INLINE void settle() {
    WD_UNROLLED(int r = 0; r < Rows; ++r) {
      WD_UNROLLED(int i = 0; i < Inputs; ++i) lanes[r][i] = in_register(lanes[r][i]);
    }
  }
  // One for each row.
  [[nodiscard]] WD_AVX2_INLINE __m128 sums(int i) const {
    return sums_of_lanes(lanes[0][i], lanes[1 % Rows][i], lanes[2 % Rows][i], lanes[3 % Rows][i]);
  }
};

}  // namespace wd::cpu::avx2
