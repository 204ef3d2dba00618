// Steps for the planners, which read sizes and strides but no data.
#pragma once

#include <algorithm>
#include <bit>
#include <random>

#include "cuda/experts/smem_layout.h"
#include "format/formats.h"
#include "ops/moe/block.h"

namespace wd {

constexpr GpuFacts kH100{132, 227 << 10, 3352};
constexpr GpuFacts kH200{132, 227 << 10, 4814};
constexpr GpuFacts kA100{108, 163 << 10, 2039, 80};
constexpr GpuFacts kL4{58, 99 << 10, 300, 80};

inline Matrix dense_matrix(int rows, int columns, const FormatInfo& format) {
  Matrix matrix{};
  matrix.rows = rows;
  matrix.columns = columns;
  matrix.weights.row_stride = int64_t{columns} * format.bits / 8;
  matrix.weights.expert_stride = rows * matrix.weights.row_stride;
  // The finest and widest scales that the format allows.
  matrix.scale_dtype = format.scale_dtype == WD_DTYPE_DEFAULT ? WD_F32 : format.scale_dtype;
  matrix.block_columns_log2 = std::countr_zero<uint32_t>(std::max(format.span, 1));
  return matrix;
}

inline ExpertsStep dense_step(wd_format format, int hidden, int intermediate, int experts, int top_k, int tokens = 1) {
  ExpertsStep step{};
  step.experts.format = format;
  step.experts.hidden = hidden;
  step.experts.intermediate = intermediate;
  step.experts.count = experts;
  step.experts.gate = step.experts.up = dense_matrix(intermediate, hidden, format_info(format));
  step.experts.down = dense_matrix(hidden, intermediate, format_info(format));
  step.top_k = top_k;
  step.tokens = tokens;
  return step;
}

// A full chunk of tokens, with widths that are multiples of `multiple`, up to 16,384.
inline ExpertsStep random_step(std::mt19937& random, int multiple = 8) {
  const auto from_1_to = [&](int most) { return static_cast<int>(random() % most) + 1; };
  const auto width = [&] { return round_up(8 * from_1_to(1 << from_1_to(11)), multiple); };
  const FormatInfo& format = all_formats()[random() % all_formats().size()];
  const int experts = from_1_to(WD_MAX_EXPERTS);
  const int hidden = width();
  const int intermediate = width();
  const int top_k = from_1_to(WD_MAX_TOP_K);
  return dense_step(format.id, hidden, intermediate, experts, top_k, std::min(kMaxChunkTokens, kMaxChunkPairs / top_k));
}

}  // namespace wd
