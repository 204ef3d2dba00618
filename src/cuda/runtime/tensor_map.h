// How the copy engine sees a layer's weights.
#pragma once

#include <cuda.h>

#include "cuda/experts/ring/plan.h"

namespace wd::cuda {

// The two halves of gate/up, then down. Each is [expert][row][byte], read in boxes of one strip's rows by 128 bytes.
struct WeightMaps {
  CUtensorMap maps[3];
};

WeightMaps map_weights(const Experts& experts, const RingPlan& plan);

}  // namespace wd::cuda
