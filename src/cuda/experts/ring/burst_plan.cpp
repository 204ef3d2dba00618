#include "cuda/experts/ring/burst_plan.h"

#include <algorithm>

#include "format/formats.h"

namespace wd {
namespace {

constexpr int kMostTokens = 2;        // beyond which too many experts are shared
constexpr int kMostUnits = 255;       // of a stage
constexpr int kSideBySide = 4;        // blocks on a multiprocessor, that keep memory busy
constexpr int kReservedBytes = 1024;  // of shared memory, by each block
constexpr int kResidentWarps = 40;    // that the registers allow

BurstPlan plan_phase(const ExpertsStep& step, const GpuFacts& gpu, RingPhaseIndex index) {
  const int strips = index == kDownPhase ? step.top_k : 1;
  BurstPlan plan{};
  RingPhase& phase = plan.phase = describe_phase(step.experts, index);
  phase.cut_into_strips(1);
  plan.layout = phase.lay_out(kBurstBits, 1, std::min(phase.units, kMostUnits), 1, true);
  plan.sums = plan.layout.metadata + phase.box_rows() * plan.layout.metadata_pitch;
  plan.strip_bytes = round_up(plan.sums + 4 * kWarpgroupWarps * phase.box_rows(), kBoxBytes);
  plan.top_k = FastDivisor::of(step.top_k);
  const bool few_blocks = step.pairs() * phase.strips < kSideBySide * gpu.multiprocessors;
  plan.units_ahead = std::min(step.tokens > 1 || few_blocks ? 2 : 1, phase.units);
  const int slot_warps = 2 * phase.halves[0].columns <= unit_columns(kBurstBits) ? 1 : kBurstSlotWarps;
  plan.warps = index == kDownPhase ? strips * slot_warps : kWarpgroupWarps;
  plan.shared_bytes = strips * (plan.strip_bytes + 4 * kTileRows);
  return plan;
}

bool fits(const BurstPlan& plan, const GpuFacts& gpu) {
  return plan.phase.units <= kMostUnits && plan.phase.strips <= kMostGridRows &&
         plan.shared_bytes <= gpu.shared_bytes_per_block;
}

// Nothing keeps memory busy between blocks, so they must all start at once, or at least run several to a
// multiprocessor.
bool pays(const BurstPlan& plan, int columns, const GpuFacts& gpu) {
  const int room = gpu.shared_bytes_per_block + kReservedBytes;
  const int side_by_side = std::min(room / (plan.shared_bytes + kReservedBytes), kResidentWarps / plan.warps);
  return side_by_side >= kSideBySide || columns * plan.phase.strips <= side_by_side * gpu.multiprocessors;
}

}  // namespace

std::optional<BurstPlans> plan_burst(const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning) {
  const bool wanted = tuning.burst.value_or(step.tokens <= kMostTokens ? 1 : 0) != 0;
  if (!wanted || format_info(step.experts.format).bits != kBurstBits || step.top_k > kMostBurstSlots) {
    return std::nullopt;
  }
  BurstPlans plans{plan_phase(step, gpu, kGateUpPhase), plan_phase(step, gpu, kDownPhase)};
  if (!fits(plans.gate_up, gpu) || !fits(plans.down, gpu)) return std::nullopt;
  if (!tuning.burst && !(pays(plans.gate_up, step.pairs(), gpu) && pays(plans.down, step.tokens, gpu))) {
    return std::nullopt;
  }
  plans.down.shared_bytes = spread_out(plans.down.shared_bytes, step.tokens * plans.down.phase.strips, gpu);
  return plans;
}

}  // namespace wd
