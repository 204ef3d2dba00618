#pragma once

#include <bit>
#include <cstdint>

#include "base/numbers.h"

namespace wd {

// Division of values below 2^31 by a positive constant, as a multiply and a shift.
struct FastDivisor {
  int divisor;
  uint32_t multiplier;
  int shift;

  static FastDivisor of(int divisor) {
    const int shift = 31 + static_cast<int>(std::bit_width(static_cast<uint32_t>(divisor - 1)));
    return {divisor, static_cast<uint32_t>(ceil_div(uint64_t{1} << shift, static_cast<uint64_t>(divisor))), shift};
  }

  [[nodiscard]] WD_HOST_DEVICE int divide(int value) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(value)} * multiplier >> shift);
  }
  [[nodiscard]] WD_HOST_DEVICE int remainder(int value) const { return value - divide(value) * divisor; }
};

// The same for a divisor that a kernel finds out for itself. The value times the divisor must be below 2^31.
struct SmallDivisor {
  uint32_t multiplier;

  WD_HOST_DEVICE explicit SmallDivisor(int divisor) : multiplier(divisor > 0 ? 0x80000000U / divisor + 1 : 0) {}

  [[nodiscard]] WD_HOST_DEVICE int divide(int value) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(value) * 2} * multiplier >> 32);
  }
};

}  // namespace wd
