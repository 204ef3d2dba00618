// The choice between the ring and the tile kernels, whose bits differ.
#pragma once

#include "cuda/experts/tuning.h"
#include "ops/moe/views.h"

namespace wd {

// If the call is batch-invariant, only `ring_from` makes the answer depend on the number of tokens.
bool prefers_ring(const ExpertsStep& step, const Tuning& tuning, bool batch_invariant);

}  // namespace wd
