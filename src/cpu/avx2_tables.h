// Every one-byte scale and zero point, decoded: loading from a table takes no vector unit.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "cpu/tables.h"

namespace wd::cpu::avx2 {

// From this E8M0 byte up, a code times its scale may be too large for a float.
constexpr int kHugeScale = 247;

inline constexpr auto kE8m0Values = table_of<256>([](int byte) {
  if (byte == 0) return 0x1p-127F;
  return byte == 255 ? kNan : std::bit_cast<float>(byte << 23);
});

inline constexpr auto kMxfp8Factors =
    table_of<256>([](int byte) { return byte < kHugeScale ? kE8m0Values[byte] * kE4m3Gain : kNan; });

// The sixteen E2M1 values under a scale, in BF16, which holds each exactly: two tables for a byte shuffle.
struct alignas(32) NibbleTable {
  std::array<uint8_t, 16> low;
  std::array<uint8_t, 16> high;
};

constexpr NibbleTable e2m1_times(float scale) {
  const bool is_nan = std::bit_cast<uint32_t>(scale) == std::bit_cast<uint32_t>(kNan);
  NibbleTable table{};
  for (int code = 0; code < 16; ++code) {
    const auto bits = std::bit_cast<uint32_t>(is_nan ? kNan : kE2m1Values[code] * scale);
    table.low[code] = static_cast<uint8_t>(bits >> 16);
    table.high[code] = static_cast<uint8_t>(bits >> 24);
  }
  return table;
}

inline constexpr auto kMxfp4Tables =
    table_of<256>([](int byte) { return e2m1_times(byte < kHugeScale ? kE8m0Values[byte] : kNan); });
inline constexpr auto kNvfp4Tables = table_of<256>([](int byte) { return e2m1_times(kE4m3Values[byte]); });

// Vector i holds floats whose i-th nibble counts in ones, and is the table's index. Their other 12 low bits are set.
using Int4Frames = std::array<std::array<float, 8>, 4>;
alignas(32) inline constexpr auto kFramedNibbles = table_of<16>([](int nibble) {
  Int4Frames frames{};
  for (int i = 0; i < 4; ++i)
    frames[i].fill(std::bit_cast<float>((150 - 4 * i) << 23 | (0xffff ^ (15 - nibble) << 4 * i)));
  return frames;
});

}  // namespace wd::cpu::avx2
