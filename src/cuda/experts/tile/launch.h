#pragma once

#include "cuda/experts/launch.h"

namespace wd::cuda {

// Where the activation has no gate, these take a step whose gate matrix is its up matrix.
void launch_gate_up(Launcher& launcher, const ExpertsStep& step, const GateUpPlan& plan);
void launch_gate_up(Launcher& launcher, const ExpertsStep& step, const DirectPlan& plan);
void launch_down(Launcher& launcher, const ExpertsStep& step, const DownPlan& plan);
void launch_down(Launcher& launcher, const ExpertsStep& step, const DirectPlan& plan);

}  // namespace wd::cuda
