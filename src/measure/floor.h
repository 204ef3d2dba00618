// What memory alone allows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "measure/device.h"

namespace wd::measure {

// Microseconds for one launch that only reads `bytes` contiguous bytes, in the fastest of the device's launch shapes.
// Successive calls read successive parts of `pool`: the reads are cold if the other parts add up to cold_distance().
double read_floor(Device& device, std::span<const uint8_t> pool, size_t bytes, Repeats repeats, bool overlap = false);

// The device's sustained read rate, in bytes a second.
double read_ceiling(Device& device);

}  // namespace wd::measure
