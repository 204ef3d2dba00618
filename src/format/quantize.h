// Quantising, as three passes over tasks that are independent within a pass: global scales, block scales, codes. There
// is no multiply-add to fuse and no sum to reorder, so the GPU, plain C++ and the CPU's vector loops agree to the bit.
#pragma once

#include <cstdint>

#include "format/matrix.h"
#include "format/quantize_codes.h"
#include "format/quantize_octet.h"

namespace wd {

// A matrix and its BF16 counterpart. Expert e of `dense` is expert first_expert + e of `matrix`.
struct QuantizeJob {
  wd_format format;
  bool needs_global_scale;
  int first_expert;
  int experts;
  Matrix matrix;
  Plane dense;
};

// The least and the greatest of zero and some weights, as the bits of their BF16 magnitudes. These order as integers,
// with NaN on top.
struct Extent {
  uint32_t negative = 0;
  uint32_t positive = 0;

  WD_HOST_DEVICE void merge(const Extent& other) {
    negative = other.negative > negative ? other.negative : negative;
    positive = other.positive > positive ? other.positive : positive;
  }
  WD_HOST_DEVICE void add(uint32_t code) { merge(code < 0x8000U ? Extent{0, code} : Extent{code - 0x8000U, 0}); }
  [[nodiscard]] WD_HOST_DEVICE float below() const { return Bf16Element::decode(negative); }
  [[nodiscard]] WD_HOST_DEVICE float above() const { return Bf16Element::decode(positive); }
  [[nodiscard]] WD_HOST_DEVICE float largest() const { return negative > positive ? below() : above(); }
};

// The threads that share a task. A GPU has larger teams with the same members.
struct SoloTeam {
  static WD_HOST_DEVICE int rank() { return 0; }
  static WD_HOST_DEVICE int size() { return 1; }
  static WD_HOST_DEVICE Extent merged(const Extent& extent) { return extent; }
  static WD_HOST_DEVICE void order_stores() {}
};

struct Span {
  int begin;
  int end;
};

// Block `index` along an axis of `size` that starts `offset` into its first block.
WD_HOST_DEVICE Span block_span(int index, int block_log2, int offset, int size) {
  const int64_t begin = (int64_t{index} << block_log2) - offset;
  const int64_t end = begin + (int64_t{1} << block_log2);
  return {begin < 0 ? 0 : static_cast<int>(begin), end > size ? size : static_cast<int>(end)};
}

template <class Team>
WD_HOST_DEVICE Extent extent_of(const Plane& dense, int expert, Span rows, Span columns) {
  const int row_octets = (columns.end - columns.begin) / kOctet;
  int row = rows.begin + Team::rank() / row_octets;
  int octet = Team::rank() % row_octets;
  Extent extent;
  while (row < rows.end) {
    const Octet<16> weights = load_dense(dense.at(expert, row), columns.begin + octet * kOctet);
    for (int i = 0; i < kOctet; ++i) extent.add(weights.code(i));
    octet += Team::size();
    if (octet >= row_octets) {
      row += octet / row_octets;
      octet %= row_octets;
    }
  }
  return Team::merged(extent);
}

WD_HOST_DEVICE void store_bits(const uint8_t* address, wd_dtype dtype, uint32_t bits) {
  void* target = const_cast<uint8_t*>(address);
  if (dtype == WD_F32) {
    *static_cast<float*>(target) = float_from_bits(bits);
  } else if (dtype_bytes(dtype) == 2) {
    *static_cast<uint16_t*>(target) = static_cast<uint16_t>(bits);
  } else {
    *static_cast<uint8_t*>(target) = static_cast<uint8_t>(bits);
  }
}

// The scale that takes `width` to `steps`. Where all weights are zero any scale would do, and 1 is the custom.
WD_HOST_DEVICE float scale_for(float width, float steps) {
  if (!is_finite(width)) return float_from_bits(kFloatNanBits);
  return width == 0 ? 1.0F : width / steps;
}

// Pass 1. ModelOpt's recipe: the largest block scale becomes the largest E4M3 number.
template <class Codec, class Team>
WD_HOST_DEVICE void quantize_global_scale(const QuantizeJob& job, int expert) {
  const Matrix& matrix = job.matrix;
  float scale = 1;
  if constexpr (Codec::kScaled) {
    if (job.needs_global_scale) {
      const Extent extent = extent_of<Team>(job.dense, expert, {0, matrix.rows}, {0, matrix.columns});
      scale = scale_for(extent.largest(), Encoder<typename Codec::Element>::kLargest * Encoder<E4m3Element>::kLargest);
    }
  }
  if (Team::rank() == 0) store_bits(matrix.global_scales.at(expert, 0), WD_F32, encode_scale(scale, WD_F32));
}

template <class Codec>
WD_HOST_DEVICE uint32_t block_scale_bits(const Extent& extent, float global_scale, wd_dtype dtype) {
  constexpr float kLargest = Encoder<typename Codec::Element>::kLargest;
  if constexpr (Codec::kScaleDtype == WD_E8M0) {
    // OCP MX: the block's largest exponent less the element's.
    if (!is_finite(extent.largest())) return 255;
    const int code =
        static_cast<int>(bits_of(extent.largest()) >> 23) - (static_cast<int>(bits_of(kLargest) >> 23) - 127);
    return code < 0 ? 0 : code;
  } else if constexpr (Codec::kZeroPoints) {
    // compressed-tensors: the codes span the range. Halves are added, since the width itself may overflow.
    return encode_scale(scale_for(extent.below() / 2 + extent.above() / 2, kLargest), dtype);
  } else {
    return encode_scale(scale_for(extent.largest(), kLargest * global_scale), dtype);
  }
}

// The grid of pass 2 for one expert. Eight rows share a word of zero points, so one task then takes all eight.
template <class Codec>
struct ScaleTasks {
  static constexpr int kBlocksDown = Codec::kZeroPoints ? 8 : 1;
  int block_rows;
  int block_columns;

  WD_HOST_DEVICE explicit ScaleTasks(const Matrix& matrix)
      : block_rows(((matrix.rows - 1 + matrix.row_offset) >> matrix.block_rows_log2) + 1),
        block_columns(matrix.block_column(matrix.columns - 1) + 1) {}
  [[nodiscard]] WD_HOST_DEVICE int rows() const { return (block_rows + kBlocksDown - 1) / kBlocksDown; }
};

// Pass 2.
template <class Codec, class Team>
WD_HOST_DEVICE void quantize_scales(const QuantizeJob& job, int expert, int task_row, int block_column) {
  const Matrix& matrix = job.matrix;
  const ScaleTasks<Codec> tasks(matrix);
  const wd_dtype dtype = scale_dtype_of<Codec>(matrix);
  const Span columns = block_span(block_column, matrix.block_columns_log2, matrix.column_offset, matrix.columns);
  uint32_t zero_points = 0;
  for (int i = 0; i < ScaleTasks<Codec>::kBlocksDown; ++i) {
    const int block_row = task_row * ScaleTasks<Codec>::kBlocksDown + i;
    if (block_row >= tasks.block_rows) break;
    const Span rows = block_span(block_row, matrix.block_rows_log2, matrix.row_offset, matrix.rows);
    const Extent extent = extent_of<Team>(job.dense, expert, rows, columns);
    if (Team::rank() != 0) continue;
    const uint32_t bits = block_scale_bits<Codec>(extent, matrix.global_scale(expert), dtype);
    store_bits(matrix.scales.at(expert, block_row) + int64_t{block_column} * dtype_bytes(dtype), dtype, bits);
    zero_points |= Encoder<Uint4Element>::encode(extent.below() / decode_bits(bits, dtype)) << (4 * i);
  }
  if (Codec::kZeroPoints && Team::rank() == 0) {
    store_octet(matrix.zero_points.at(expert, task_row), block_column * kOctet, Octet<4>{{zero_points}});
  }
}

// Pass 3. Codes come from the scales as stored, so that rounding a scale costs no accuracy.
template <class Codec>
WD_HOST_DEVICE void quantize_octet(const QuantizeJob& job, int expert, int row, int column) {
  using Element = typename Codec::Element;
  const Matrix& matrix = job.matrix;
  const Octet<16> weights = load_dense(job.dense.at(expert, row), column);
  if constexpr (Codec::kScaled) {
    const float scale = scale_at<Codec>(matrix, expert, row, column) * matrix.global_scale(expert);
    const float zero_point = zero_point_at<Codec>(matrix, expert, row, column);
    Octet<Element::kBits> codes{};
    for (int i = 0; i < kOctet; ++i) {
      const float value = Bf16Element::decode(weights.code(i)) / scale;
      codes.set(i, Encoder<Element>::encode(std::is_same_v<Element, Uint4Element> ? value + zero_point : value));
    }
    store_octet(matrix.weights.at(expert, row), column, codes);
  } else {
    store_octet(matrix.weights.at(expert, row), column, weights);
  }
}

// The only pass of dequantising.
template <class Codec>
WD_HOST_DEVICE void dequantize_octet(const QuantizeJob& job, int dense_expert, int row, int column) {
  using Element = typename Codec::Element;
  const Matrix& matrix = job.matrix;
  const int expert = job.first_expert + dense_expert;
  const auto codes = load_octet<Element::kBits>(matrix.weights.at(expert, row), column);
  const float scale = scale_at<Codec>(matrix, expert, row, column);
  const float zero_point = zero_point_at<Codec>(matrix, expert, row, column);
  const float global_scale = matrix.global_scale(expert);
  Octet<16> weights{};
  for (int i = 0; i < kOctet; i += 2) {
    weights.words[i / 2] = pack_bf16(centred_value<Element>(codes.code(i), zero_point) * scale * global_scale,
                                     centred_value<Element>(codes.code(i + 1), zero_point) * scale * global_scale);
  }
  store_dense(job.dense.at(dense_expert, row), column, weights);
}

}  // namespace wd
