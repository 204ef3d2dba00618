#include "checkpoint/widen.h"

#include <array>
#include <cstring>
#include <vector>

#include "checkpoint/array.h"
#include "format/dtype.h"

namespace wd::checkpoint {
namespace {

float value_of(Code code, uint32_t bits) {
  switch (code) {
    case Code::kE4M3:
      return E4m3Element::decode(bits);
    case Code::kE5M2:
      return f16_to_float(static_cast<uint16_t>(bits << 8));
    case Code::kE2M1:
      return E2m1Element::decode(bits & 15U);
    case Code::kInt8:
      return static_cast<int8_t>(bits);
    default:
      return static_cast<float>(bits);
  }
}

std::vector<float> floats_of(const Piece& piece) {
  const Array stored("scales", piece.read_as, {piece.view.rows * piece.view.columns});
  piece.read(stored.data());
  const wd_dtype dtype = piece.read_as == Dtype::kU8 ? WD_E8M0 : public_dtype(piece.read_as);
  std::vector<float> values(static_cast<size_t>(stored.shape()[0]));
  for (size_t at = 0; at < values.size(); ++at) values[at] = load_float(stored.data() + at * dtype_bytes(dtype), dtype);
  return values;
}

// One for each scale.
std::vector<float> zero_points_of(const StoredMatrix& matrix, const View& grid) {
  const float middle = matrix.code == Code::kPacked ? static_cast<float>(1 << (matrix.bits - 1)) : 0;
  std::vector<float> zeros(static_cast<size_t>(grid.rows * grid.columns), middle);
  const std::optional<Piece>& piece = matrix.pieces[kZeroPoints];
  if (!piece) return zeros;
  const std::vector<uint32_t> words = piece->words();
  if (matrix.code == Code::kInt8) {
    for (size_t at = 0; at < zeros.size(); ++at) {
      zeros[at] = value_of(Code::kInt8, field_at(words.data(), 1, 8, static_cast<int64_t>(at)));
    }
    return zeros;
  }
  for (int64_t group = 0; group < grid.columns; ++group) {
    uint32_t carry = 0;  // see gptq_zero_points_plus_one
    for (int64_t row = 0; row < grid.rows; ++row) {
      if (row * matrix.bits % 32 == 0) carry = 0;
      uint32_t zero = field_at(words.data() + group, grid.columns, matrix.bits, row);
      if (matrix.zero_points_less_one) zero += 1 + carry;
      carry = zero >> matrix.bits;
      zeros[row * grid.columns + group] = static_cast<float>(zero - (carry << matrix.bits));
    }
  }
  return zeros;
}

}  // namespace

void widen(const StoredMatrix& matrix, uint16_t* to) {
  const Piece codes = matrix.pieces[kWeights].value_or(Piece{});
  if (matrix.code == Code::kFloat) {
    codes.read(to);
    return;
  }
  const Piece grid = matrix.pieces[kScales].value_or(Piece{});
  const std::vector<uint32_t> words = codes.words();
  const std::vector<float> scales = floats_of(grid);
  const std::vector<float> zeros = zero_points_of(matrix, grid.view);
  const std::optional<Piece>& global = matrix.pieces[kGlobalScales];
  const float global_scale = global ? floats_of(*global).front() : 1;

  std::vector<uint32_t> groups(static_cast<size_t>(matrix.columns));
  for (int64_t column = 0; column < matrix.columns; ++column) groups[column] = column / matrix.block.columns;
  if (matrix.group_index) groups = matrix.group_index->words();
  std::array<float, 256> values{};
  for (uint32_t bits = 0; bits < values.size(); ++bits) values[bits] = value_of(matrix.code, bits);

  const int64_t row_bytes = codes.bytes() / matrix.rows;
  std::vector<uint32_t> row_words(static_cast<size_t>(row_bytes + 3) / sizeof(uint32_t));
  for (int64_t row = 0; row < matrix.rows; ++row) {
    std::memcpy(row_words.data(), reinterpret_cast<const uint8_t*>(words.data()) + row * row_bytes, row_bytes);
    const int64_t first = row / matrix.block.rows * grid.view.columns;
    for (int64_t column = 0; column < matrix.columns; ++column) {
      const int64_t at = first + groups[column];
      const float code = values[field_at(row_words.data(), 1, matrix.bits, column)];
      *to++ = float_to_bf16((code - zeros[at]) * scales[at] * global_scale);
    }
  }
}

}  // namespace wd::checkpoint
