// Seeded random numbers that are the same on every compiler and on the GPU, which <random>'s distributions are not.
#pragma once

#include <array>
#include <cstdint>

#include "base/numbers.h"

namespace wd::measure {

// Output number `index` of the SplitMix64 generator.
WD_HOST_DEVICE uint64_t random_bits(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

class Random {
 public:
  explicit Random(uint64_t seed) : seed_(seed) {}

  uint64_t bits() { return random_bits(seed_, drawn_++); }
  double uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }  // in [0, 1)

  // Mean 0 and variance 1: a sum of four uniform values, so never beyond 3.5.
  float bell() {
    const uint64_t four = bits();
    const uint64_t sum = (four & 0xffff) + ((four >> 16) & 0xffff) + ((four >> 32) & 0xffff) + (four >> 48);
    return (static_cast<float>(sum) - 131070.0F) / 37837.23F;
  }

 private:
  uint64_t seed_;
  uint64_t drawn_ = 0;
};

// Words to draw from. A palette gives gigabytes any distribution and any encoding at the speed of memory.
constexpr int kPaletteWords = 4096;
using Palette = std::array<uint32_t, kPaletteWords>;

// Fills 16-byte vector number `index` of `words`.
WD_HOST_DEVICE void draw_vector(const uint32_t* palette, uint64_t seed, uint64_t index, uint32_t* words) {
  const uint64_t bits = random_bits(seed, index);
  for (int word = 0; word < 4; ++word) words[word] = palette[(bits >> (16 * word)) % kPaletteWords];
}

}  // namespace wd::measure
