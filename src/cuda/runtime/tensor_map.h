// How TMA sees one projection's weights.
#pragma once

#include <cuda.h>

#include "format/matrix.h"

namespace wd::cuda {

constexpr int kTensorMapBoxBytes = 128;

// [expert][row][byte], read in swizzled boxes of `box_rows` by 128 bytes. With `whole_lines`, L2 fetches all of a line
// that a box touches, which makes fewer trips to memory where boxes straddle lines.
CUtensorMap map_weights(const Matrix& matrix, int experts, int bits, int box_rows, bool whole_lines);

}  // namespace wd::cuda
