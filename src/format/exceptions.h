// The weights of packed BF16 that have no 12-bit code. Their codes are zero, and they are added to a row's dot product
// afterwards.
//
// An entry is a 32-bit word: its column over its BF16 bits. Each row has a record of two words, whose address needs no
// load. It holds the entries themselves, or 0 for none. Only a row with more than two points into a list.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/numbers.h"
#include "format/plane.h"

namespace wd {

// Columns and counts take 16 bits.
constexpr int kWidestPackedRow = 0xffff;

WD_HOST_DEVICE uint32_t exception_entry(int column, uint16_t bits) {
  return static_cast<uint32_t>(column) << 16 | bits;
}

struct alignas(8) ExceptionRecord {
  static constexpr int kEntries = 2;
  uint32_t first;
  uint32_t second;

  // Zero always has a code, so a first word whose BF16 bits are zero is free to hold a count.
  static WD_HOST_DEVICE ExceptionRecord of_list(uint32_t start, uint32_t count) { return {count << 16, start}; }
  [[nodiscard]] WD_HOST_DEVICE bool empty() const { return first == 0; }
  [[nodiscard]] WD_HOST_DEVICE uint32_t listed() const { return (first & 0xffffU) == 0 ? first >> 16 : 0; }

  // Those of them that lie in a list of this size: all, unless the record is damaged.
  [[nodiscard]] WD_HOST_DEVICE uint32_t listed_within(uint32_t list_size) const {
    const uint32_t room = second < list_size ? list_size - second : 0;
    return listed() < room ? listed() : room;
  }
};

struct Exceptions {
  Plane records;
  const uint32_t* list;
  uint32_t list_size;
  uint32_t first_column;  // entries count columns in the whole layer, of which the matrix may be a shard
  uint32_t columns;

  [[nodiscard]] WD_HOST_DEVICE ExceptionRecord record(int expert, int row) const {
    return *reinterpret_cast<const ExceptionRecord*>(records.at(expert, row));
  }

  // Calls visit(column, bits) for a row's exceptions, by rising column. No record can make it read out of bounds.
  template <class Visitor>
  WD_HOST_DEVICE void for_each(ExceptionRecord record, const Visitor& visit) const {
    const auto visit_entry = [&](uint32_t entry) {
      const uint32_t column = (entry >> 16) - first_column;
      if (entry != 0 && column < columns) visit(static_cast<int>(column), static_cast<uint16_t>(entry));
    };
    if (record.listed() == 0) {
      visit_entry(record.first);
      visit_entry(record.second);
      return;
    }
    const uint32_t count = record.listed_within(list_size);
    for (uint32_t i = 0; i < count; ++i) visit_entry(list[record.second + i]);
  }

  // Adds a row's exceptions to its dot product with `x`, which already has the row's scale.
  [[nodiscard]] WD_HOST_DEVICE float added_to(float dot, ExceptionRecord record, const uint16_t* x) const {
    if (record.empty()) return dot;
    for_each(record,
             [&](int column, uint16_t bits) { dot = std::fma(bf16_to_float(bits), bf16_to_float(x[column]), dot); });
    return dot;
  }
};

}  // namespace wd
