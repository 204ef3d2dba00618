// How the burst kernels divide a step. They sum as the ring kernel does, so a layer may use either for any batch.
#pragma once

#include <optional>

#include "base/fast_divisor.h"
#include "cuda/experts/ring/phase.h"
#include "cuda/experts/tuning.h"

namespace wd {

constexpr int kBurstBits = 4;
constexpr int kBurstSlotWarps = 2;   // or 1, for rows that fill only half of a unit
constexpr int kMostBurstSlots = 15;  // each has a barrier of its own

// One projection. Shared memory has the block's strips, and then their weighted outputs.
struct BurstPlan {
  RingPhase phase;
  StageLayout layout;  // of a strip
  int sums;            // where its quarters' sums follow
  int strip_bytes;
  FastDivisor top_k;
  int units_ahead;  // of gate/up that are on their way: 1 or 2
  int warps;
  int shared_bytes;
};

struct BurstPlans {
  BurstPlan gate_up;
  BurstPlan down;
};

// For a layer that the ring kernel reads. Empty where that kernel should take the step itself.
std::optional<BurstPlans> plan_burst(const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning);

}  // namespace wd
