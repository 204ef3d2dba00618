#pragma once

#include <cstdint>

#include "checkpoint/piece.h"

namespace wd::checkpoint {

// Reads any stored matrix as BF16 [rows, columns]. Each weight is worked out in FP32 and rounded to nearest.
void widen(const StoredMatrix& matrix, uint16_t* to);

}  // namespace wd::checkpoint
