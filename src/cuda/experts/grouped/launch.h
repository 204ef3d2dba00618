#pragma once

#include "cuda/experts/launch.h"

namespace wd::cuda {

// Writes the groups' records, clears the counts of claimed tasks, and with `orders_x` fills scratch.ordered_x.
void launch_sort(Launcher& launcher, const ExpertsStep& step, const GroupedPlan& plan, const GroupedScratch& scratch,
                 bool orders_x);

}  // namespace wd::cuda
