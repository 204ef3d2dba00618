// Each design puts its plan's kernels on the stream, and takes its scratch from the workspace.
#pragma once

#include "cuda/experts/select.h"
#include "cuda/runtime/launcher.h"
#include "ops/workspace.h"

namespace wd::cuda {

void launch(Launcher& launcher, ExpertsStep step, const ScalarPlan& plan, Workspace& workspace);
void launch(Launcher& launcher, ExpertsStep step, const TilePlan& plan, Workspace& workspace);
void launch(Launcher& launcher, ExpertsStep step, RingPlan plan, Workspace& workspace);
void launch(Launcher& launcher, ExpertsStep step, const BurstPlans& plans, Workspace& workspace);
void launch(Launcher& launcher, ExpertsStep step, const GroupedPlan& plan, Workspace& workspace);

// The tile design's launch, in its parts.
ExpertsStep with_neurons(ExpertsStep step, Workspace& workspace);
void launch_gate_up(Launcher& launcher, const ExpertsStep& step, const TilePlan& plan);
void launch_down(Launcher& launcher, const ExpertsStep& step, const TilePlan& plan);

void launch_side_by_side(Launcher& launcher, const ExpertsStep& routed_step, GroupedPlan routed_plan,
                         const ExpertsStep& shared_step, GroupedPlan shared_plan, Workspace& workspace);

void launch_convert(Launcher& launcher, const ConvertStep& step);

// What the kernels that this device runs were compiled for, such as 90.
int code_version(const Launcher& launcher);

}  // namespace wd::cuda
