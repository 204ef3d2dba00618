#include "cuda/experts/select.h"

#include "base/error.h"
#include "format/formats.h"

namespace wd {
namespace {

constexpr int kNarrowestTileLayer = 64;  // below this width most of a tile's stage would be padding
constexpr int kFewExpertsPerSlot = 8;
constexpr int64_t kLargeTokenBytes = int64_t{128} << 20;
constexpr int64_t kSparingTokenBytes = int64_t{40} << 20;  // for which the ring's start is a tenth of the time

// A step of either size earns that start back. The tile kernels lose less on BF16, which needs no widening.
struct LongStep {
  int tokens;
  int64_t bytes;
};
constexpr int64_t kLeastStepBytes = int64_t{8} << 20;  // a shared expert may be too small at any number of tokens
constexpr LongStep kLongStep{8, int64_t{224} << 20};
constexpr LongStep kLongBf16Step{16, int64_t{640} << 20};

bool has_few_experts(const Experts& experts, int top_k) { return experts.count <= kFewExpertsPerSlot * top_k; }

// The ring reads faster than the tile kernels, and takes fewer instructions for 4 bits and for an expert with many
// pairs. But its start costs a few more microseconds.
bool prefers_ring(const ExpertsStep& step, const Wishes& wishes) {
  const Experts& experts = step.experts;
  const int bits = format_info(experts.format).bits;
  const int64_t token_bytes = step.top_k * expert_bytes(experts);
  const bool few_large_experts = has_few_experts(experts, step.top_k) && token_bytes >= kLargeTokenBytes;
  if (bits == 4 || few_large_experts) return true;
  if (wishes.tuning.ring_from) return step.tokens >= *wishes.tuning.ring_from;
  // One design then serves every batch, and the tile kernels fall furthest behind on FP8 down rows of one stage.
  if (wishes.batch_invariant)
    return bits == 8 && experts.intermediate <= stage_columns(bits) && token_bytes >= kSparingTokenBytes;
  const LongStep least = bits == 16 ? kLongBf16Step : kLongStep;
  return most_step_bytes(step) >= (step.tokens >= least.tokens ? kLeastStepBytes : least.bytes);
}

// The mean pairs an expert at which the grouped kernels catch up with the ring. They sum each 32 columns of INT4 apart.
int most_ring_mean_pairs(const FormatInfo& format) {
  if (format.bits == 4 && format.scale_dtype == WD_DTYPE_DEFAULT) return 17;
  return format.exceptions || (format.bits == 4 && format.scale_dtype == WD_E8M0) ? 4 : 7;
}

// The ring needs no sort, and starts sooner than the grouped kernels, but each eight pairs of an expert cost it more.
bool ring_outlasts_decode(const Experts& experts, int64_t tokens, int top_k, const Wishes& wishes) {
  const int decode_tokens = decode_chunk_tokens(top_k);
  if (tokens > most_ring_tokens(experts, top_k) || !prefers_ring(step_of(experts, decode_tokens, top_k), wishes))
    return false;
  // A few experts make too few tasks to keep the grouped kernels' blocks level.
  if (has_few_experts(experts, top_k) && 2 * tokens <= 3 * decode_tokens) return true;
  return tokens * top_k <= int64_t{most_ring_mean_pairs(format_info(experts.format))} * experts.count;
}

// A table's design holds only for its own batch sizes, so a batch-invariant call cannot follow it.
std::optional<Design> design_asked_for(const Wishes& wishes) {
  if (wishes.kernel == WD_KERNEL_SCALAR) return Design::kScalar;
  if (wishes.kernel == WD_KERNEL_GROUPED) return Design::kGrouped;
  if (wishes.tuning.ring == 1) return Design::kRing;
  const std::optional<Design> tabled = wishes.tuning.design;
  const bool allowed = wishes.kernel == WD_KERNEL_AUTO || tabled == Design::kTile || tabled == Design::kRing;
  return allowed && !wishes.batch_invariant ? tabled : std::nullopt;
}

Design design_by_rule(const ExpertsStep& step, const Wishes& wishes) {
  if (wishes.kernel == WD_KERNEL_AUTO) {
    // Only the grouped design is fast at every size, so it is the one for a call whose bits must not depend on that.
    const bool one_for_all = wishes.batch_invariant && !wishes.tuning.ring_from;
    if (one_for_all || step.tokens > decode_chunk_tokens(step.top_k)) return Design::kGrouped;
    if (std::max(step.experts.hidden, step.experts.intermediate) < kNarrowestTileLayer) return Design::kScalar;
  }
  return !wishes.tuning.ring && prefers_ring(step, wishes) ? Design::kRing : Design::kTile;
}

template <class Plan>
Plan fitting(const std::optional<Plan>& plan, Design design, const GpuFacts& gpu) {
  if (plan) return *plan;
  fail(ErrorKind::kUnsupported, "the {} kernels need more than this GPU's {} bytes of shared memory a block",
       design_name(design), gpu.shared_bytes_per_block);
}

ExpertsPlan plan_design(Design design, const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning) {
  if (design == Design::kScalar) return {plan_scalar(step.experts)};
  if (design == Design::kGrouped) return {fitting(plan_grouped(step, gpu, tuning), design, gpu)};
  if (design == Design::kRing && ring_obstacle(step.experts, gpu) == nullptr) {
    if (const std::optional<BurstPlans> burst = plan_burst(step, gpu, tuning)) return {*burst};
    return {plan_ring(step, gpu, tuning)};
  }
  return {fitting(plan_tiles(step, gpu, tuning), Design::kTile, gpu)};
}

const char* unmet_launch_parameter(const ExpertsPlan& plan, const Tuning& tuning) {
  if (tuning.burst == 1 && !std::holds_alternative<BurstPlans>(plan.kernels))
    return "the burst kernels take only the ring design's 4-bit layers, with top-k up to 15 and rows that fit a block";
  const auto* tile = std::get_if<TilePlan>(&plan.kernels);
  if ((tuning.direct_up == 1 && (tile == nullptr || !tile->direct_gate_up())) ||
      (tuning.direct_down == 1 && (tile == nullptr || !tile->direct_down())))
    return "the direct kernels take only the tile design's layers, with rows that fit a block";
  return nullptr;
}

}  // namespace

Design ExpertsPlan::design() const {
  constexpr Design kDesigns[] = {Design::kScalar, Design::kTile, Design::kRing, Design::kRing, Design::kGrouped};
  return kDesigns[kernels.index()];
}

const char* ExpertsPlan::name() const {
  if (const auto* tile = std::get_if<TilePlan>(&kernels)) {
    if (tile->direct_gate_up()) return tile->direct_down() ? "tile/direct" : "tile/direct+stream";
    return tile->direct_down() ? "tile/stream+direct" : "tile/stream";
  }
  if (const auto* ring = std::get_if<RingPlan>(&kernels))
    return ring->launch == RingLaunch::kWhole ? "ring/whole" : "ring/split";
  return std::holds_alternative<BurstPlans>(kernels) ? "ring/burst" : design_name(design());
}

std::optional<Design> design_for_large_batch(const Block& block, int64_t tokens, int top_k, const GpuFacts& gpu,
                                             const Wishes& wishes) {
  if (!block.experts || wishes.kernel == WD_KERNEL_GROUPED) return Design::kGrouped;
  if (wishes.kernel == WD_KERNEL_SCALAR) return std::nullopt;
  const bool readable =
      ring_obstacle(*block.experts, gpu) == nullptr && (!block.shared || ring_obstacle(*block.shared, gpu) == nullptr);
  if (wishes.tuning.ring == 1) return readable ? std::optional(Design::kRing) : std::nullopt;
  if (wishes.kernel == WD_KERNEL_TILE) return std::nullopt;
  const bool may_choose = readable && !wishes.batch_invariant && !wishes.tuning.ring;
  const bool on_ring = may_choose && ring_outlasts_decode(*block.experts, tokens, top_k, wishes);
  return on_ring ? Design::kRing : Design::kGrouped;
}

ExpertsPlan plan_experts(const ExpertsStep& step, const GpuFacts& gpu, const Wishes& wishes) {
  const std::optional<Design> asked = design_asked_for(wishes);
  ExpertsPlan plan = plan_design(asked ? *asked : design_by_rule(step, wishes), step, gpu, wishes.tuning);
  const bool missed = asked && *asked != plan.design();
  plan.unmet = missed ? ring_obstacle(step.experts, gpu) : unmet_launch_parameter(plan, wishes.tuning);
  return plan;
}

size_t scratch_bytes(Design design, const ExpertsStep& step) {
  Workspace workspace;
  if (design == Design::kGrouped) {
    GroupedScratch::of(step, workspace);
  } else {
    take_neurons(step, workspace);
    if (design == Design::kRing) RingScratch::of(step, workspace);
  }
  return workspace.bytes();
}

}  // namespace wd
