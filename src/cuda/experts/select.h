// The choice among the designs, whose bits differ. It is made here and nowhere else.
#pragma once

#include <warpdecode/warpdecode.h>

#include <variant>

#include "cuda/experts/grouped/plan.h"
#include "cuda/experts/ring/burst_plan.h"
#include "cuda/experts/ring/plan.h"
#include "cuda/experts/scalar/plan.h"
#include "cuda/experts/tile/plan.h"
#include "cuda/experts/tuning.h"
#include "ops/moe/block.h"
#include "ops/moe/views.h"

namespace wd {

// What the caller, or else the tuning table, asks for.
struct Wishes {
  wd_kernel kernel = WD_KERNEL_AUTO;
  bool batch_invariant = false;
  Tuning tuning{};
};

struct ExpertsPlan {
  std::variant<ScalarPlan, TilePlan, RingPlan, BurstPlans, GroupedPlan> kernels;
  const char* unmet = nullptr;  // a wish that these kernels do not meet, and why

  [[nodiscard]] Design design() const;
  [[nodiscard]] const char* name() const;  // "design/kernels", as docs/kernels.md lists them
};

// The design for every chunk of a batch that is larger than a decode chunk: the ring or the grouped one. Empty where
// the wishes leave only designs that take a decode chunk at a time.
std::optional<Design> design_for_large_batch(const Block& block, int64_t tokens, int top_k, const GpuFacts& gpu,
                                             const Wishes& wishes);

// Reads the step's sizes and weights' layout, and none of its tensors. In a batch-invariant call, the design does not
// depend on the number of tokens unless `ring_from` says so.
ExpertsPlan plan_experts(const ExpertsStep& step, const GpuFacts& gpu, const Wishes& wishes);

// What launching that design takes from the workspace, on any GPU.
size_t scratch_bytes(Design design, const ExpertsStep& step);

}  // namespace wd
