// The float64 oracle: the block on the dequantised weights, with nothing rounded in between. All tensors are host
// memory.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/moe/block.h"

namespace wd {

struct ReferenceRouting {
  std::vector<int> ids;  // best first
  std::vector<double> weights;
  double margin;  // by how much the closest loser, expert or group, lost: small means a near-tie
};

ReferenceRouting reference_route(const Router& router, const Batch& batch, int64_t token);

// One row of y, from the ids and weights in the batch. The block's router is not run.
std::vector<double> reference_output(const Block& block, const Batch& batch, int64_t token);

}  // namespace wd
