// Packing BF16 into Packed12Element codes and exceptions, and unpacking it, a row at a time. The CPU's vector loops
// give the same bytes. It works on bits, so no floating-point mode can change a weight.
//
// A row's scale byte is the BF16 exponent field of the highest of the 15 binades that its normal codes cover.
#pragma once

#include <cstdint>
#include <cstring>

#include "format/quantize.h"
#include "format/widen.h"

namespace wd {

constexpr int kLowestPackedScale = 15;  // under which a code's bits are the BF16's own
constexpr int kHighestPackedScale = 254;

WD_HOST_DEVICE int trailing_zeros(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(static_cast<int>(bits)) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

// The scales under which a BF16 has a code: those that it does not exceed, and that drop none of its set bits.
struct ScaleRange {
  int lowest;
  int highest;  // under `lowest` for infinity and NaN

  static WD_HOST_DEVICE ScaleRange of(uint32_t bits) {
    const int exponent = static_cast<int>(bits >> 7 & 0xffU);
    if ((bits & 0x7fffU) == 0) return {0, kHighestPackedScale};
    const int highest = kLowestPackedScale + (exponent == 0 ? 0 : exponent - 1) + trailing_zeros(bits | 0x80U);
    return {exponent, highest < kHighestPackedScale ? highest : kHighestPackedScale};
  }
  [[nodiscard]] WD_HOST_DEVICE bool holds(int scale) const { return lowest <= scale && scale <= highest; }
};

// For a BF16 whose range holds the scale.
WD_HOST_DEVICE uint32_t packed_code(uint32_t bits, int scale) {
  const int base = scale - kLowestPackedScale;
  const int exponent = static_cast<int>(bits >> 7 & 0xffU);
  if ((bits & 0x7fffU) == 0) return bits;
  if (exponent > base) return bits - (base << 7);
  const uint32_t significand = exponent == 0 ? bits & 0x7fU : (bits & 0x7fU) | 0x80U;
  return (bits & 0x8000U) | significand >> (base + 1 - (exponent == 0 ? 1 : exponent));
}

WD_HOST_DEVICE uint32_t unpacked_code(uint32_t code, int scale) {
  int base = scale - kLowestPackedScale;
  uint32_t magnitude = code & 0x7ffU;
  if (magnitude == 0) return code;
  for (; magnitude < 0x80U && base > 0; --base) magnitude <<= 1;
  return (code & 0x8000U) | ((magnitude + (static_cast<uint32_t>(base) << 7)) & 0x7fffU);
}

struct RowPlan {
  uint32_t list_start;
  uint16_t exceptions;
  uint8_t scale;

  [[nodiscard]] WD_HOST_DEVICE uint32_t listed() const {
    return exceptions > ExceptionRecord::kEntries ? exceptions : 0;
  }
};

template <class Visitor>
WD_HOST_DEVICE void for_each_weight(const uint8_t* dense, int columns, const Visitor& visit) {
  for (int column = 0; column < columns; column += kOctet) {
    const Octet<16> weights = load_dense(dense, column);
    for (int i = 0; i < kOctet; ++i) visit(weights.code(i));
  }
}

// The lowest scale that leaves the fewest exceptions.
WD_HOST_DEVICE RowPlan best_plan(const uint8_t* dense, int columns) {
  uint16_t changes[kHighestPackedScale + 2] = {};  // in the number of weights with a code, from one scale to the next
  for_each_weight(dense, columns, [&](uint32_t bits) {
    const ScaleRange range = ScaleRange::of(bits);
    if (range.highest < range.lowest) return;
    ++changes[range.lowest];
    --changes[range.highest + 1];
  });
  RowPlan best{0, static_cast<uint16_t>(columns), kLowestPackedScale};
  uint16_t exceptions = best.exceptions;
  for (int scale = 0; scale <= kHighestPackedScale; ++scale) {
    exceptions -= changes[scale];
    if (scale >= kLowestPackedScale && exceptions < best.exceptions)
      best = {0, exceptions, static_cast<uint8_t>(scale)};
  }
  return best;
}

// Nearly always the largest weight sets the scale. Only a row that would then need the list is searched, so that an
// outlier becomes an exception and does not make exceptions of the rest.
WD_HOST_DEVICE RowPlan plan_row(const uint8_t* dense, int columns) {
  uint32_t largest = kLowestPackedScale << 7;
  for_each_weight(dense, columns,
                  [&](uint32_t bits) { largest = (bits & 0x7fffU) > largest ? bits & 0x7fffU : largest; });
  if (largest >> 7 > kHighestPackedScale) return best_plan(dense, columns);
  RowPlan plan{0, 0, static_cast<uint8_t>(largest >> 7)};
  for_each_weight(dense, columns,
                  [&](uint32_t bits) { plan.exceptions += ScaleRange::of(bits).holds(plan.scale) ? 0 : 1; });
  return plan.listed() == 0 ? plan : best_plan(dense, columns);
}

WD_HOST_DEVICE void store_packed_octet(const uint8_t* row, int column, const Octet<16>& codes) {
  for (int i = 0; i < Packed12Element::kWords; ++i) {
    uint8_t* address = const_cast<uint8_t*>(row) + Packed12Element::word_offset(column, i);
    *reinterpret_cast<uint32_t*>(address) = Packed12Element::word(codes.words, i);
  }
}

WD_HOST_DEVICE void pack_row(const QuantizeJob& job, int expert, int row, RowPlan plan) {
  const Matrix& matrix = job.matrix;
  const Exceptions& exceptions = matrix.exceptions;
  auto* record = reinterpret_cast<ExceptionRecord*>(const_cast<uint8_t*>(exceptions.records.at(expert, row)));
  *record = plan.listed() == 0 ? ExceptionRecord{} : ExceptionRecord::of_list(plan.list_start, plan.listed());
  int found = 0;
  const auto add_exception = [&](uint32_t entry) {
    if (found == plan.exceptions) return;  // only if the source has changed since the plan
    if (plan.listed() != 0) {
      const_cast<uint32_t*>(exceptions.list)[plan.list_start + found] = entry;
    } else {
      (found == 0 ? record->first : record->second) = entry;
    }
    ++found;
  };
  for (int column = 0; column < matrix.columns; column += kOctet) {
    const Octet<16> weights = load_dense(job.dense.at(expert, row), column);
    Octet<16> codes{};
    for (int i = 0; i < kOctet; ++i) {
      const uint32_t bits = weights.code(i);
      if (ScaleRange::of(bits).holds(plan.scale)) {
        codes.set(i, packed_code(bits, plan.scale));
      } else {
        add_exception(exception_entry(static_cast<int>(exceptions.first_column) + column + i, bits));
      }
    }
    store_packed_octet(matrix.weights.at(expert, row), column, codes);
  }
  store_bits(matrix.scale_row(expert, row), WD_E8M0, plan.scale);
  if (row == 0 && matrix.global_scales.data != nullptr)
    store_bits(matrix.global_scales.at(expert, 0), WD_F32, bits_of(1));
}

WD_HOST_DEVICE Octet<16> unpacked_octet(const uint8_t* row, int column, int scale) {
  uint32_t words[Packed12Element::kWords];
  Packed12Element::load(words, row, column);
  Octet<16> weights;
  for (int i = 0; i < kOctet / 2; ++i) {
    const uint32_t codes = Packed12Element::pair(words, i);
#ifdef __CUDA_ARCH__
    // Both products are exact, and these instructions never flush to zero. This keeps a GPU at its memory's speed.
    weights.words[i] = multiply_pairs(multiply_pairs(codes, Widen<Packed12Element>::kOperand), scale * 0x00800080U);
#else
    weights.words[i] = unpacked_code(codes & 0xffffU, scale) | unpacked_code(codes >> 16, scale) << 16;
#endif
  }
  return weights;
}

// A team unpacks a row, and its first member then writes the exceptions over their zeros.
template <class Team>
WD_HOST_DEVICE void unpack_row(const QuantizeJob& job, int dense_expert, int row) {
  const Matrix& matrix = job.matrix;
  const int expert = job.first_expert + dense_expert;
  const int scale = *matrix.scale_row(expert, row);
  const ExceptionRecord record = matrix.exceptions.record(expert, row);
  const float global_scale = matrix.global_scale(expert);
  const auto scaled = [&](uint32_t pair) {
    return global_scale == 1 ? pair : pack_bf16(low_half(pair) * global_scale, high_half(pair) * global_scale);
  };
  const uint8_t* dense = job.dense.at(dense_expert, row);
  for (int column = Team::rank() * kOctet; column < matrix.columns; column += Team::size() * kOctet) {
    Octet<16> weights = unpacked_octet(matrix.weights.at(expert, row), column, scale);
    for (uint32_t& pair : weights.words) pair = scaled(pair);
    store_dense(dense, column, weights);
  }
  Team::order_stores();
  matrix.exceptions.for_each(record, [&](int column, uint16_t bits) {
    if (Team::rank() == 0) store_bits(dense + int64_t{2} * column, WD_BF16, scaled(bits));
  });
}

}  // namespace wd
