#include "checkpoint/repack.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

namespace wd::checkpoint {
namespace {

// The nibble of an AWQ word that holds each of its eight rows.
constexpr std::array<uint32_t, 8> kAwqNibble = {0, 4, 1, 5, 2, 6, 3, 7};

uint32_t awq_code(uint32_t word, size_t row) { return word >> (4 * kAwqNibble.at(row)) & 15U; }

template <class T>
std::span<T> elements(void* data, int64_t rows, int64_t columns) {
  return {static_cast<T*>(data), static_cast<size_t>(rows * columns)};
}

// From two's complement to codes that are 8 more.
void offset_nibbles(void* data, int64_t rows, int64_t columns) {
  for (uint32_t& word : elements<uint32_t>(data, rows, columns)) word ^= 0x88888888U;
}

}  // namespace

void awq_weights_to_rows(void* data, int64_t rows, int64_t columns) {
  const auto width = static_cast<size_t>(columns);
  std::vector<uint32_t> stored(width);
  for (size_t first = 0; first < static_cast<size_t>(rows) * width; first += width) {
    const std::span<uint32_t> eight_rows = elements<uint32_t>(data, rows, columns).subspan(first, width);
    std::ranges::copy(eight_rows, stored.begin());
    for (size_t row = 0; row < 8; ++row) {
      for (size_t column = 0; column < width; column += 8) {
        uint32_t word = 0;
        for (size_t k = 0; k < 8; ++k) word |= awq_code(stored[column + k], row) << (4 * k);
        eight_rows[(row * width + column) / 8] = word;
      }
    }
  }
}

void awq_zero_points_in_order(void* data, int64_t rows, int64_t columns) {
  for (uint32_t& word : elements<uint32_t>(data, rows, columns)) {
    const uint32_t stored = word;
    word = 0;
    for (size_t row = 0; row < 8; ++row) word |= awq_code(stored, row) << (4 * row);
  }
}

void signed_awq_weights_to_rows(void* data, int64_t rows, int64_t columns) {
  offset_nibbles(data, rows, columns);
  awq_weights_to_rows(data, rows, columns);
}

void signed_awq_zero_points_in_order(void* data, int64_t rows, int64_t columns) {
  offset_nibbles(data, rows, columns);
  awq_zero_points_in_order(data, rows, columns);
}

// Writers subtract from the whole word, so a zero point of 0 borrows from its neighbour. The carry gives that back.
void gptq_zero_points_plus_one(void* data, int64_t rows, int64_t columns) {
  for (uint32_t& word : elements<uint32_t>(data, rows, columns)) word += 0x11111111U;
}

void take_reciprocals(void* data, int64_t rows, int64_t columns) {
  for (float& value : elements<float>(data, rows, columns)) value = 1 / value;
}

}  // namespace wd::checkpoint
