// Codes, decoded at compile time. Tables are constants, since a fork can leave the guard of a static variable locked.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <limits>

namespace wd::cpu {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <size_t Size, class Function>
constexpr auto table_of(const Function& entry) {
  std::array<decltype(entry(0)), Size> table{};
  for (size_t i = 0; i < Size; ++i) table[i] = entry(static_cast<int>(i));
  return table;
}

inline constexpr auto kE4m3Values = table_of<256>([](int byte) {
  const int bits = byte % 128;
  if (bits == 127) return kNan;
  const float size = bits < 8 ? static_cast<float>(bits) * 0x1p-9F : std::bit_cast<float>((bits + (120 << 3)) << 20);
  return byte < 128 ? size : -size;
});

// Read as an FP16 number, an E4M3 code lacks this much: the difference of the biases.
constexpr float kE4m3Gain = 256;

inline constexpr auto kE2m1Values = table_of<16>([](int code) {
  constexpr std::array<float, 8> kSizes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code < 8 ? kSizes[code] : -kSizes[code - 8];
});

}  // namespace wd::cpu
