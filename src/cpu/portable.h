// Plain loops over any whole octets of a row. They serve processors without AVX2, and the ends of rows that the vector
// loops leave.
#pragma once

#include <array>

#include "cpu/kernels.h"

namespace wd::cpu {

// Eight running sums, which a compiler can keep in vectors without reordering any.
using Lanes = std::array<float, kOctet>;

inline float sum_of(const Lanes& lanes) {
  return ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) + ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
}

// Part of a row, widened.
constexpr int kSliceColumns = 256;
using Slice = std::array<float, kSliceColumns>;

void add_columns(const Tile& tile, Span rows, Span columns, Dots& dots);
void add_exceptions(const Tile& tile, Dots& dots);
void dequantize_columns(const QuantizeJob& job, int dense_expert, int row, Span columns);

}  // namespace wd::cpu
