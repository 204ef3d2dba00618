#pragma once

#include "cuda/experts/ring/plan.h"
#include "cuda/runtime/tensor_map.h"
#include "format/formats.h"

namespace wd::cuda {

// The two halves of gate/up, then down. A box is one strip's rows.
struct WeightMaps {
  CUtensorMap maps[3];

  static WeightMaps of(const Experts& experts, const RingPlan& plan) {
    static_assert(kBoxBytes == kTensorMapBoxBytes);
    const auto map = [&](const RingPhase& phase, int half) {
      return map_weights(phase.halves[half], experts.count, format_info(experts.format).bits, phase.strip_rows,
                         phase.shares_sectors);
    };
    return {{map(plan.phases[kGateUpPhase], 0), map(plan.phases[kGateUpPhase], 1), map(plan.phases[kDownPhase], 0)}};
  }
};

}  // namespace wd::cuda
