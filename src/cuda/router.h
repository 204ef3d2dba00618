#pragma once

#include "cuda/launcher.h"
#include "moe/backend.h"

namespace wd::cuda {

// The two halves of a step whose x, weights and gate are all BF16.
void launch_router_matmul(Launcher& launcher, const RouteStep& route);
void launch_select(Launcher& launcher, const RouteStep& step);

}  // namespace wd::cuda
