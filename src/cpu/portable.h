// Plain loops over any whole octets of a row. They serve processors without AVX2, and the ends of rows that the vector
// loops leave.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/kernels.h"

namespace wd::cpu {

using Lanes = std::array<float, kOctet>;

inline float sum_of(const Lanes& lanes) {
  return ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) + ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
}

template <class Element>
Lanes decode_octet(const uint8_t* row, int column, float zero_point) {
  const auto codes = load_octet<Element::kBits>(row, column);
  Lanes values;
#pragma GCC unroll 8
  for (int i = 0; i < kOctet; ++i) values[i] = centred_value<Element>(codes.code(i), zero_point);
  return values;
}

template <class Codec>
[[gnu::noinline]] void add_columns(const Tile& tile, Span columns, Dots& dots) {
  const Matrix& matrix = tile.matrix;
  std::array<Lanes, kMaxTileInputs> sums;
  for (int row = tile.rows.begin; row < tile.rows.end; ++row) {
    std::fill_n(sums.begin(), tile.inputs.size(), Lanes{});
    for (int column = columns.begin; column < columns.end; column += kOctet) {
      const Lanes weights = decode_octet<typename Codec::Element>(
          matrix.weights.at(tile.expert, row), column, zero_point_at<Codec>(matrix, tile.expert, row, column));
      const float scale = scale_at<Codec>(matrix, tile.expert, row, column);
      for (size_t input = 0; input < tile.inputs.size(); ++input) {
        const uint16_t* x = tile.inputs[input] + column;
        for (int i = 0; i < kOctet; ++i) sums[input][i] += weights[i] * bf16_to_float(x[i]) * scale;
      }
    }
    for (size_t input = 0; input < tile.inputs.size(); ++input)
      dots[input][row - tile.rows.begin] += sum_of(sums[input]);
  }
}

template <class Codec>
[[gnu::noinline]] void dequantize_columns(const QuantizeJob& job, int dense_expert, int row, Span columns) {
  for (int column = columns.begin; column < columns.end; column += kOctet) {
    dequantize_octet<Codec>(job, dense_expert, row, column);
  }
}

}  // namespace wd::cpu
