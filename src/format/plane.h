#pragma once

#include <cstdint>

#include "base/numbers.h"

namespace wd {

// A value for each (expert, row): strides are in bytes, and never mean "packed".
struct Plane {
  const uint8_t* data;
  int64_t expert_stride;
  int64_t row_stride;

  [[nodiscard]] WD_HOST_DEVICE const uint8_t* at(int expert, int row) const {
    // A row stride fits 32 bits, and saying so saves the kernels half of their address arithmetic.
    return data + static_cast<uint32_t>(expert) * expert_stride +
           uint64_t{static_cast<uint32_t>(row)} * static_cast<uint32_t>(row_stride);
  }
};

}  // namespace wd
