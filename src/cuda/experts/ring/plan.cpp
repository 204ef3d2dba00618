#include "cuda/experts/ring/plan.h"

#include <algorithm>
#include <bit>

#include "format/formats.h"

namespace wd {
namespace {

constexpr int kLeastSharedBytes = 224 << 10;  // holds the largest table beside the largest stage
constexpr int kMostTableCounts = 1 << 16;     // one for each expert and 32 pairs
constexpr int kStageKibibytes = 32;
constexpr int kPackedStageKibibytes = 40;  // three units
constexpr int kBusyStageKibibytes = 48;    // where the warpgroups, and not memory, set the pace
constexpr int kFastStageKibibytes = 48;
constexpr int kSplitStageKibibytes = 64;
constexpr int kBusyPairsPerExpert = 8;
constexpr int kWindowKibibytes = 64;
constexpr int kPackedWindowKibibytes = 76;  // two stages
constexpr int kFastWindowKibibytes = 2 * kFastStageKibibytes;
constexpr int kFastGigabytesPerSecond = 32;  // for each multiprocessor: an H100 has 25, an H200 36
constexpr int kBriefWindowKibibytes = 48;
constexpr int64_t kBriefStepBytes = 96 << 20;
constexpr int kLongestLoneStrip = 64 << 10;
constexpr int kLongestTwoTileRow = 3 << 10;
constexpr int kPrefetchSliceKibibytes = 16;
constexpr int kStripCost = 3;
constexpr int kFewestClaims = 3;             // for each block
constexpr int kMostWeighedStrips = 1 << 14;  // keeps the sum of the costs in 31 bits
constexpr int kInputPercent = 25;
constexpr int kFourBitInputPercent = 12;  // warpgroups that share a stage leave more of the ring to the copies

// Whether a tensor map can describe the matrix, and no warp's quarter of a unit starts inside a span of columns.
bool is_readable(const Matrix& matrix, const FormatInfo& format) {
  const int span = std::min(format.span, unit_columns(format.bits) / kWarpgroupWarps);
  return fits_tensor_map(matrix, format.bits) && matrix.columns % kRingStepColumns == 0 &&
         (span == 0 || matrix.column_offset % span == 0);
}

struct Planner {
  const ExpertsStep& step;
  const GpuFacts& gpu;
  const Tuning& tuning;
  const Experts& experts = step.experts;
  const FormatInfo& format = format_info(experts.format);
  int most_experts = std::min(step.pairs(), experts.count);
  int warpgroup_pairs = most_warpgroup_pairs(format.bits, format.scale_dtype);
  int group_pairs = choose_group_pairs();
  bool may_be_narrow = group_pairs <= 8;
  // A block then cannot turn small stages over as fast as memory fills them. In 4 bits the warpgroups are slower still.
  bool fast_memory =
      format.bits > 4 && gpu.memory_gigabytes_per_second / gpu.multiprocessors >= kFastGigabytesPerSecond;

  [[nodiscard]] int choose_group_pairs() const {
    // Two warpgroups widen a strip twice. That beats reading it twice where widening is free, or the warpgroups have
    // time.
    const bool splits = format.bits == 16 || (format.bits > 4 && !has_many_pairs(step));
    const int wanted =
        tuning.ring_group_pairs.value_or(std::min(step.tokens, splits ? 2 * warpgroup_pairs : warpgroup_pairs));
    return static_cast<int>(std::bit_ceil<uint32_t>(std::min(wanted, 2 * warpgroup_pairs)));
  }

  [[nodiscard]] bool is_split(int size_class) const { return 1 << size_class > warpgroup_pairs; }
  [[nodiscard]] int most_strips(int size_class) const {
    return is_split(size_class) ? kRingConsumers / 2 : kRingConsumers;
  }

  // Strips of one tile are for steps that would otherwise leave warpgroups idle, and for rows so long that blocks would
  // otherwise end far apart. But they cost the warpgroups more, who have no time for that if they widen for fast
  // memory.
  void share_out(RingPhase& phase, std::optional<int> tiles) const {
    const int tile_rows = phase.gated ? kTileRows / 2 : kTileRows;
    const int rows = phase.halves[0].rows;
    const bool scarce = most_groups(step, group_pairs) * ceil_div(rows, tile_rows) < 5 * gpu.multiprocessors;
    const bool long_rows = phase.units * unit_bytes(format.bits) > kLongestTwoTileRow;
    const bool hurried = fast_memory && format.bits < 16;
    phase.cut_into_strips(may_be_narrow ? tiles.value_or(scarce || (long_rows && !hurried) ? 1 : 2) : 2);
  }

  // Small claims end closer together, but each costs a trip to L2.
  [[nodiscard]] int choose_claim(const RingPhase& down) const {
    const int64_t strip_bytes = int64_t{down.strip_rows} * experts.intermediate * format.bits / 8;
    const int strips = strip_bytes >= 32 << 10 ? 2 : (strip_bytes > 8 << 10 ? 4 : 8);
    const int groups = most_experts / kRounds;
    return groups * down.strips >= kFewestClaims * strips * gpu.multiprocessors ? strips : 0;
  }

  [[nodiscard]] int choose_stage_kibibytes() const {
    if (fast_memory) return kFastStageKibibytes;
    if (format.bits == 4 && step.pairs() >= kBusyPairsPerExpert * experts.count) return kBusyStageKibibytes;
    return format.exceptions ? kPackedStageKibibytes : kStageKibibytes;
  }

  // Memory prefers long runs of a row, so a stage has only as many strips as it takes to outweigh its inputs, and to
  // keep several warpgroups at work where one strip would fill the ring. It is then as wide as the target allows.
  void size_stages(RingPhase& phase) const {
    const int target = tuning.ring_stage.value_or(choose_stage_kibibytes()) << 10;
    const int split_target = tuning.ring_stage.value_or(kSplitStageKibibytes) << 10;
    const int input_percent = tuning.ring_inputs.value_or(format.bits == 4 ? kFourBitInputPercent : kInputPercent);
    const int strip_bytes = phase.box_rows() * unit_bytes(format.bits);
    for (int size = 0; 1 << size <= group_pairs; ++size) {
      const int input_bytes = 2 * unit_columns(format.bits) << size;
      const int for_inputs = ceil_div(100 * input_bytes, input_percent * strip_bytes);
      const int for_target = ceil_div(target * 3 / 4, strip_bytes * phase.units);
      const int for_warpgroups = ceil_div(strip_bytes * phase.units, kLongestLoneStrip);
      const auto wanted = static_cast<int>(std::bit_ceil<uint32_t>(std::max({for_inputs, for_target, for_warpgroups})));
      phase.most_strips[size] = static_cast<uint8_t>(std::min(most_strips(size), wanted));
    }
    // Narrow bands give a block with few strips some of each round.
    phase.band_strips = std::ranges::max(phase.most_strips);
    for (int strips = 1; strips <= kRingConsumers; ++strips) {
      for (int size = 0; 1 << size <= group_pairs; ++size) {
        const int unit = strips * phase.box_rows() * unit_bytes(format.bits) + (unit_columns(format.bits) << size);
        const int aim = is_split(size) ? split_target : target;
        const int stages = ceil_div(phase.units, std::max(1, (aim + unit / 4) / unit));
        phase.stage_units[strips - 1][size] = static_cast<uint8_t>(ceil_div(phase.units, stages));
      }
    }
  }

  [[nodiscard]] RingPlan plan() const {
    RingPlan plan{};
    plan.launch = gpu.cooperative && tuning.ring_launches.value_or(1) == 1 ? RingLaunch::kWhole : RingLaunch::kGateUp;
    plan.rounds = tuning.ring_rounds.value_or(kRounds);
    plan.group_log2 = std::countr_zero(static_cast<uint32_t>(group_pairs));
    plan.most_late_pairs = tuning.ring_late_pairs.value_or(std::max(8, 2 * step.pairs() / experts.count));
    plan.warpgroup_pairs = warpgroup_pairs;
    plan.top_k = FastDivisor::of(step.top_k);
    plan.x_octets = FastDivisor::of(experts.hidden / 8);
    const int wanted = format.bits == 4 ? ceil_div(step.tokens * plan.x_octets.divisor, 32 * kReorderingWarps) : 1;
    plan.preparing_blocks = std::min({wanted, gpu.multiprocessors, kMostPreparingBlocks});
    plan.blocks = FastDivisor::of(gpu.multiprocessors);

    RingPhase& gate_up = plan.phases[kGateUpPhase] = describe_phase(experts, kGateUpPhase);
    share_out(gate_up, tuning.ring_up_tiles);
    plan.l2_prefetch =
        plan_l2_prefetch(step, gate_up.halves[0], gpu.multiprocessors, tuning.head.value_or(kPrefetchSliceKibibytes));
    RingPhase& down = plan.phases[kDownPhase] = describe_phase(experts, kDownPhase);
    share_out(down, tuning.ring_down_tiles);
    down.lone_warps =
        down.tiles == 2 && !format.exceptions && tuning.ring_lone_warps.value_or(down.units == 1 ? 1 : 0) != 0;
    if (group_pairs > 8 && std::max(gate_up.strips, down.strips) <= kMostWeighedStrips) {
      plan.strip_cost = tuning.ring_strip_cost.value_or(
          format.bits == 4 || (format.bits < 16 && !has_many_pairs(step)) ? kStripCost : 0);
    }
    if (plan.rounds == kRounds && plan.launch == RingLaunch::kWhole) {
      plan.claim_strips = tuning.ring_claim.value_or(choose_claim(down));
    }
    // Warpgroups catch up slowly in 4 bits, so a short step gains if its first stages come sooner.
    const bool brief = format.bits == 4 && most_step_bytes(step) <= kBriefStepBytes && !gate_up.shares_sectors;
    const int usual = format.exceptions ? kPackedWindowKibibytes : kWindowKibibytes;
    const int window = fast_memory ? kFastWindowKibibytes : usual;
    plan.window_bytes = tuning.ring_window.value_or(brief ? kBriefWindowKibibytes : window) << 10;

    const int room = gpu.shared_bytes_per_block - kTableOffset - lay_out_smem(step, group_pairs, 0, 0).rings;
    plan.ring_bytes = std::min(room >> 10, tuning.ring_size.value_or(room >> 10)) << 10;
    for (RingPhase& phase : plan.phases) {
      size_stages(phase);
      plan.ring_bytes = std::max(plan.ring_bytes, fit_stages(phase, room & -kStageAlignment));
    }
    plan.shared = lay_out_smem(step, group_pairs, plan.ring_bytes, 0);
    return plan;
  }

  // Narrows any stage that would take over half of the room, and returns the bytes of the largest.
  int fit_stages(RingPhase& phase, int room) const {
    int largest = 0;
    for (int size = 0; 1 << size <= group_pairs; ++size) {
      for (int strips = 1; strips <= most_strips(size); ++strips) {
        uint8_t& units = phase.stage_units[strips - 1][size];
        const auto bytes = [&] { return phase.lay_out(format.bits, strips, units, 1 << size, true).bytes; };
        while (units > 1 && 2 * bytes() > room) --units;
        largest = std::max(largest, bytes());
      }
    }
    return largest;
  }
};

}  // namespace

RingScratch RingScratch::of(const ExpertsStep& step, Workspace& workspace) {
  const int hidden = step.experts.hidden;
  if (hidden > kWidestRingLayer) return {};
  return {workspace.take(step.pairs(), hidden, WD_F32), workspace.take(step.tokens, hidden, WD_BF16),
          reinterpret_cast<RingSignals*>(workspace.take_bytes(step.tokens == 0 ? 0 : sizeof(RingSignals)))};
}

int most_ring_tokens(const Experts& experts, int top_k) {
  return std::min(kMostTablePairs, kMostTableCounts / experts.count * 32) / top_k;
}

const char* ring_obstacle(const Experts& experts, const GpuFacts& gpu) {
  if (!has_tma(gpu.code_version)) return "the ring is not in the code that this GPU runs";
  if (gpu.shared_bytes_per_block < kLeastSharedBytes || gpu.multiprocessors > kMostRingBlocks)
    return "the ring needs 224 KiB of shared memory a block, and at most 255 multiprocessors";
  const FormatInfo& format = format_info(experts.format);
  const bool readable = is_readable(experts.up, format) && is_readable(experts.down, format) &&
                        (!experts.activation.gated() || is_readable(experts.gate, format));
  if (readable && experts.hidden <= kWidestRingLayer) return nullptr;
  return "the ring needs H up to 16,384, H and I in multiples of 32, rows aligned to 16 bytes, and shards that start "
         "on their scales";
}

RingPlan plan_ring(const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning) {
  return Planner{step, gpu, tuning}.plan();
}

}  // namespace wd
