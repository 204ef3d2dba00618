#pragma once

#include "cuda/experts/launch.h"

namespace wd::cuda {

// One set of experts, with its scratch.
struct GroupedStep {
  const ExpertsStep& step;
  const GroupedPlan& plan;
  GroupedScratch scratch;
};

// Writes the groups' records, clears the counts, and with `orders_x` fills scratch.ordered_x.
void launch_sort(Launcher& launcher, const GroupedStep& experts, bool orders_x);

// Makes the slab's columns of y. `shared` may be null. Otherwise it takes the place of the step's addend.
void launch_combine(Launcher& launcher, const GroupedStep& routed, const GroupedStep* shared, const GroupedPhase& slab);

}  // namespace wd::cuda
