#pragma once

#include "cpu/kernels.h"
#include "cpu/schedule.h"
#include "ops/moe/views.h"
#include "ops/workspace.h"

namespace wd::cpu {

// Less than a GPU takes, so it fits what wd_workspace_bytes asks for.
struct ExpertsScratch {
  Pair* pairs;
  Rows neurons;  // by the pairs' places
  float* sums;   // of y; each task's columns lie together

  static ExpertsScratch of(const ExpertsStep& step, Workspace& workspace);
};

void run_linear(const LinearStep& step, const Kernels& kernels, int threads);
void run_select(const SelectStep& step, int threads);
void run_experts(const ExpertsStep& step, const ExpertsScratch& scratch, const Kernels& kernels, int threads);

}  // namespace wd::cpu
