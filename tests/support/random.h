#pragma once

#include <cstdint>

namespace wd::test {

// SplitMix64: fast enough to fill weights, and the same sequence with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed * 0xd1342543de82ef95U) {}

  uint64_t bits() {
    uint64_t mixed = state_ += 0x9e3779b97f4a7c15U;
    mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9U;
    mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111ebU;
    return mixed ^ (mixed >> 31);
  }
  int below(int count) { return static_cast<int>(bits() % static_cast<uint64_t>(count)); }
  float between(float low, float high) { return low + (high - low) * static_cast<float>(bits() >> 40) * 0x1p-24F; }

 private:
  uint64_t state_;
};

}  // namespace wd::test
