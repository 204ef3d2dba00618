// A checked view of one projection of every expert, and the plain definition of each weight's value.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "format/codec.h"
#include "format/dtype.h"
#include "format/exceptions.h"
#include "format/plane.h"

namespace wd {

struct Matrix {
  int rows;
  int columns;
  Plane weights;  // null for the gate of an activation that has none
  Plane scales;
  Plane zero_points;
  Plane global_scales;
  Plane bias;
  wd_dtype scale_dtype;
  wd_dtype bias_dtype;
  int block_rows_log2;
  int block_columns_log2;
  int row_offset;  // of a shard, inside its first scale block
  int column_offset;
  Exceptions exceptions;

  [[nodiscard]] WD_HOST_DEVICE int block_column(int column) const {
    return (column + column_offset) >> block_columns_log2;
  }
  [[nodiscard]] WD_HOST_DEVICE const uint8_t* scale_row(int expert, int row) const {
    return scales.at(expert, (row + row_offset) >> block_rows_log2);
  }
  [[nodiscard]] WD_HOST_DEVICE float global_scale(int expert) const {
    return global_scales.data == nullptr ? 1.0F : load_float(global_scales.at(expert, 0), WD_F32);
  }
  [[nodiscard]] WD_HOST_DEVICE float bias_at(int expert, int row) const {
    return bias.data == nullptr ? 0.0F : load_real(bias.at(expert, row), bias_dtype);
  }
  // A row's result, from its dot product with the block scales alone, for an input that is multiplied by `weight`.
  [[nodiscard]] WD_HOST_DEVICE float finish(int expert, int row, float dot, float weight) const {
    return std::fma(dot * global_scale(expert), weight, bias_at(expert, row));
  }
};

template <class Codec>
WD_HOST_DEVICE wd_dtype scale_dtype_of(const Matrix& matrix) {
  return Codec::kScaleDtype == WD_DTYPE_DEFAULT ? matrix.scale_dtype : Codec::kScaleDtype;
}

// The block scale alone, without the global one.
template <class Codec>
WD_HOST_DEVICE float scale_at(const Matrix& matrix, int expert, int row, int column) {
  if constexpr (Codec::kScaled) {
    const wd_dtype dtype = scale_dtype_of<Codec>(matrix);
    return load_float(matrix.scale_row(expert, row) + int64_t{matrix.block_column(column)} * dtype_bytes(dtype), dtype);
  } else {
    return 1;
  }
}

template <class Codec>
WD_HOST_DEVICE float zero_point_at(const Matrix& matrix, int expert, int row, int column) {
  if constexpr (Codec::kZeroPoints) {
    const uint8_t* word = matrix.zero_points.at(expert, row / 8) + int64_t{4} * matrix.block_column(column);
    return static_cast<float>(code_at<Uint4Element>(word, row % 8));
  } else {
    return std::is_same_v<typename Codec::Element, Uint4Element> ? Uint4Element::kDefaultZeroPoint : 0.0F;
  }
}

// A row's dot product with `x`, from that of its codes and scales.
template <class Codec>
WD_HOST_DEVICE float with_exceptions(const Matrix& matrix, int expert, int row, const uint16_t* x, float dot) {
  if constexpr (Codec::kExceptions) {
    return matrix.exceptions.added_to(dot, matrix.exceptions.record(expert, row), x);
  } else {
    return dot;
  }
}

// Exact when Real is double.
template <class Codec, class Real = double>
WD_HOST_DEVICE Real weight_at(const Matrix& matrix, int expert, int row, int column) {
  using Element = typename Codec::Element;
  const float code = Element::decode(code_at<Element>(matrix.weights.at(expert, row), column));
  Real weight = static_cast<Real>(code - zero_point_at<Codec>(matrix, expert, row, column)) *
                scale_at<Codec>(matrix, expert, row, column);
  if (Codec::kExceptions && code == 0) {
    matrix.exceptions.for_each(matrix.exceptions.record(expert, row), [&](int at, uint16_t bits) {
      if (at == column) weight = bf16_to_float(bits);
    });
  }
  return weight * matrix.global_scale(expert);
}

}  // namespace wd
