#pragma once

#include "cpu/kernels.h"
#include "ops/moe/views.h"

namespace wd::cpu {

void run_linear(const LinearStep& step, int threads);
void run_select(const SelectStep& step, int threads);
void run_experts(const ExpertsStep& step, const Kernels& kernels, int threads);

}  // namespace wd::cpu
