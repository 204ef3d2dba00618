#pragma once

#include "cuda/runtime/launcher.h"
#include "ops/moe/backend.h"

namespace wd::cuda {

// Both kernels ask for the same share of L1. Otherwise the selection's blocks cannot start beside the matmul's, and
// crowd onto the few multiprocessors that are idle.
constexpr int kRouterSharedPercent = 43;

void launch_linear(Launcher& launcher, const LinearStep& step);
void launch_select(Launcher& launcher, const SelectStep& step);

// The two halves of a step whose x, weights and gate are all BF16.
void launch_router_matmul(Launcher& launcher, const RouteStep& route, const Rows& partial_sums);
void launch_select(Launcher& launcher, const RouteStep& step, const Rows& partial_sums);

}  // namespace wd::cuda
