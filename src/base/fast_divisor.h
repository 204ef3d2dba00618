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
};

}  // namespace wd
