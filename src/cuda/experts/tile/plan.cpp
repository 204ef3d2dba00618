#include "cuda/experts/tile/plan.h"

#include <algorithm>
#include <bit>

#include "format/formats.h"

namespace wd {
namespace {

constexpr int kSpreadSlots = 768;
constexpr int kFewTokensSpreadSlots = 1536;  // where a block has fewer items than warps, and spreads them all
constexpr int kBusyWarps = 6;                // of a block, that keep memory at work
constexpr int kPrefetchSliceKibibytes = 20;
constexpr int kDirectPrefetchBytes = 32 << 10;  // for each block
constexpr int kEarlyDownWarps = 12;
constexpr int kDownSlots = 768;
constexpr int kManyPairsDownSlots = 1024;
constexpr int kSegmentsPerToken = 8;
constexpr int kSmallGroupPairs = 4;  // shrinks the table, where a small card has no room for it
constexpr int kPrefetchMebibytes = 8;
constexpr int kStreamingPrefetchMebibytes = 6;  // at least: its blocks leave the down kernel no room to start early
constexpr int kMostDirectPairs = 160;
constexpr int kMostDirectFourBitTokens = 4;  // beyond that, a block's start costs more than its bytes
constexpr int kMostBlockItems = 1 << 19;     // what the kernel's quick division allows

struct Planner {
  const ExpertsStep& step;
  const GpuFacts& gpu;
  const Tuning& tuning;
  const Experts& experts = step.experts;
  const FormatInfo& format = format_info(experts.format);
  int ring_bytes = kWarpStages * stage_bytes(format.bits);

  bool many_pairs = step.tokens > 1 && has_many_pairs(step);
  int group_pairs = choose_group_pairs();
  int most_groups = wd::most_groups(step, group_pairs);

  [[nodiscard]] int64_t prefetch_bytes(int fewest_mebibytes) const {
    return int64_t{tuning.prefetch.value_or(std::clamp(2 * step.tokens, fewest_mebibytes, kPrefetchMebibytes))} << 20;
  }

  // Larger groups read a popular expert less often, but take more slots, and make work that is harder to share out.
  [[nodiscard]] int choose_group_pairs() const {
    const bool widening_dominates = format.bits == 4 && step.tokens >= 32 && experts.count <= 256;
    const int wanted = many_pairs || widening_dominates ? 16 : std::min(step.tokens, 8);
    return static_cast<int>(std::bit_ceil<uint32_t>(tuning.group_pairs.value_or(wanted)));
  }

  [[nodiscard]] SmemLayout lay_out(int warps, int slots) const {
    return lay_out_smem(step, group_pairs, warps * ring_bytes, slots * kSlotBytes);
  }

  [[nodiscard]] StageGrid grid_of(const Matrix& low, const Matrix& high) const {
    StageGrid grid{};
    grid.lead = format.span == 0 ? 0 : low.column_offset % format.span;
    grid.stage_width = stage_columns(format.bits);
    grid.stages = ceil_div(low.columns + grid.lead, grid.stage_width);
    grid.wide =
        rows_are_wide(low, format.bits) && rows_are_wide(high, format.bits) && grid.lead * format.bits % 128 == 0;
    grid.plain = is_plain(low) && is_plain(high) && !experts.weight_on_input;
    grid.top_k = FastDivisor::of(step.top_k);
    return grid;
  }

  [[nodiscard]] StreamPlan stream_of(const Matrix& low, const Matrix& high) const {
    StreamPlan stream{};
    static_cast<StageGrid&>(stream) = grid_of(low, high);
    stream.group_log2 = std::countr_zero(static_cast<uint32_t>(group_pairs));
    return stream;
  }

  // Takes as many warps as fit beside the slots that are needed, and returns how many more slots would fit.
  int fit_warps(StreamPlan& stream, int slots, int slots_per_warp, int most_warps) const {
    const int room = gpu.shared_bytes_per_block - lay_out(0, 0).rings - slots * kSlotBytes;
    const int warp_bytes = ring_bytes + slots_per_warp * kSlotBytes;
    stream.warps = std::clamp(room / warp_bytes, 1, tuning.warps.value_or(most_warps));
    return std::max(0, room - stream.warps * warp_bytes) / kSlotBytes;
  }

  [[nodiscard]] int64_t dense_down_bytes() const { return dense_bytes(experts.down, format.bits); }

  void add_prefetch(GateUpPlan& plan) const {
    const int64_t total = dense_down_bytes() == 0 ? 0 : prefetch_bytes(kStreamingPrefetchMebibytes);
    const auto each = round_up<int64_t>(total / (int64_t{plan.stream.blocks} * plan.stream.warps), 1024);
    plan.prefetch_bytes = static_cast<int>(each);
    const int64_t count = each > 0 ? ceil_div(dense_down_bytes(), each) : 1;
    plan.prefetches_per_expert = FastDivisor::of(static_cast<int>(std::min<int64_t>(count, 1 << 30)));
  }

  [[nodiscard]] GateUpPlan gate_up() const {
    GateUpPlan plan{};
    const bool gated = experts.activation.gated();
    StreamPlan& stream = plan.stream = stream_of(gated ? experts.gate : experts.up, experts.up);
    plan.tile_neurons = gated ? kTileRows / 2 : kTileRows;
    plan.tiles = ceil_div(experts.intermediate, plan.tile_neurons);
    plan.bundle_log2 = std::min(tuning.bundle_log2.value_or(0), std::countr_zero(static_cast<uint32_t>(plan.tiles)));
    plan.stages = FastDivisor::of(stream.stages);
    const int most_items = most_groups * plan.tiles;
    stream.blocks = std::max(std::min(most_items, gpu.multiprocessors), ceil_div(most_items, kMostBlockItems));
    plan.blocks = FastDivisor::of(stream.blocks);

    const int wanted_slots = tuning.up_spread.value_or(step.tokens <= 4 ? kFewTokensSpreadSlots : kSpreadSlots);
    const int spare_slots = std::min(fit_warps(stream, 0, group_pairs, kMaxTileWarps), wanted_slots);
    const int item_slots = stream.stages * group_pairs;
    const int block_items = ceil_div(most_items, stream.blocks);
    plan.spread_items = std::min({spare_slots / item_slots, block_items, stream.warps});
    // Where every item can have a warp, those left whole would end long after the others.
    const bool lopsided = plan.spread_items < block_items && block_items <= stream.warps && block_items >= kBusyWarps;
    if (lopsided && !tuning.up_spread) plan.spread_items = 0;
    stream.shared = lay_out(stream.warps, stream.warps * group_pairs + plan.spread_items * item_slots);
    add_prefetch(plan);
    plan.l2_prefetch = plan_l2_prefetch(step, gated ? experts.gate : experts.up, stream.blocks,
                                        tuning.head.value_or(kPrefetchSliceKibibytes));
    return plan;
  }

  [[nodiscard]] DownPlan down(bool follows_direct) const {
    DownPlan plan{};
    StreamPlan& stream = plan.stream = stream_of(experts.down, experts.down);
    // Tiles are made shorter where that gives every multiprocessor the same number of bytes.
    const int waves = ceil_div(experts.hidden, kTileRows * gpu.multiprocessors);
    plan.tile_rows = tuning.down_rows.value_or(std::max(8, ceil_div(experts.hidden, waves * gpu.multiprocessors)));
    const int tiles = ceil_div(experts.hidden, plan.tile_rows);
    plan.block_tiles = ceil_div(tiles, gpu.multiprocessors);
    stream.blocks = ceil_div(tiles, plan.block_tiles);

    const int segments = tuning.down_segments.value_or(std::max(1, kSegmentsPerToken / step.top_k));
    const int segment_stages = ceil_div(stream.stages, segments);
    const int fewest_slots = step.pairs() * ceil_div(stream.stages, segment_stages);
    // A smaller block starts beside the last gate/up blocks. Only FP8 with wide blocks can spare the warps.
    const bool starts_early = follows_direct && step.tokens <= 4 && is_fp8_with_wide_blocks(format.bits, format.span);
    const int most_warps = starts_early ? kEarlyDownWarps : kMaxTileWarps;
    const int slots = std::min(fewest_slots + fit_warps(stream, fewest_slots, 0, most_warps),
                               tuning.down_slots.value_or(many_pairs ? kManyPairsDownSlots : kDownSlots));
    // With few experts there is too little to share out, so each stage becomes a part.
    const bool spread = step.pairs() * stream.stages <= slots && most_groups * segments < 4 * stream.warps;
    plan.part_stages = spread ? 1 : segment_stages;
    plan.segment_parts = spread ? segment_stages : 1;
    plan.parts = FastDivisor::of(ceil_div(stream.stages, plan.part_stages));
    const int tile_slots = step.pairs() * plan.parts.divisor;
    plan.round_tiles = FastDivisor::of(std::clamp(slots / tile_slots, 1, plan.block_tiles));
    stream.shared = lay_out(stream.warps, plan.round_tiles.divisor * tile_slots);
    return plan;
  }

  // A block holds `matrices` tiles, for `pairs` pairs each.
  [[nodiscard]] std::optional<DirectPlan> direct(const StageGrid& grid, int matrices, int pairs, int tiles) const {
    DirectPlan plan{};
    plan.grid = grid;
    plan.group_pairs = pairs;
    plan.tiles = tiles;
    plan.warps = matrices * ceil_div(grid.stages, kDirectStages);
    if (plan.warps > kMaxDirectWarps || tiles > kMostGridRows) return std::nullopt;
    plan.buffers = round_up(DirectPlan::kSlots + pairs * matrices * grid.stages * kSlotBytes, kStageAlignment);
    plan.shared_bytes = plan.buffers + matrices * grid.stages * stage_bytes(format.bits);
    if (plan.shared_bytes > gpu.shared_bytes_per_block) return std::nullopt;
    return plan;
  }

  // Nothing keeps memory busy between blocks, so they must all start at once, or at least run several to a
  // multiprocessor.
  [[nodiscard]] bool keeps_memory_busy(const DirectPlan& plan, int columns, int resident_warps) const {
    const int side_by_side = std::min(gpu.shared_bytes_per_block / plan.shared_bytes, resident_warps / plan.warps);
    return side_by_side >= 3 || columns * plan.tiles <= side_by_side * gpu.multiprocessors;
  }

  [[nodiscard]] std::optional<DirectPlan> direct_gate_up(const GateUpPlan& streaming) const {
    auto plan = direct(streaming.stream, 1, step.tokens == 1 ? 1 : kDirectPairs, streaming.tiles);
    if (!plan) return plan;
    // Where pairs outnumber the experts, many blocks would find that an earlier one serves theirs.
    const bool few_pairs =
        step.tokens == 1 || step.pairs() <= std::clamp(experts.count, kDirectPairs, kMostDirectPairs);
    const bool pays = few_pairs && (format.bits > 4 || step.tokens <= kMostDirectFourBitTokens) &&
                      keeps_memory_busy(*plan, step.pairs(), kMaxDirectWarps);
    if (tuning.direct_up.value_or(pays ? 1 : 0) == 0) return std::nullopt;
    plan->tile_rows = streaming.tile_neurons;
    // With fewer tokens the down kernel starts sooner, and a larger prefetch only delays the gate/up weights.
    const int64_t prefetch = prefetch_bytes(0);
    const int wanted_blocks = std::max(gpu.multiprocessors, static_cast<int>(prefetch / kDirectPrefetchBytes));
    const int blocks = std::min(plan->tiles * step.pairs(), wanted_blocks);
    plan->prefetch_bytes = static_cast<int>(std::min(dense_down_bytes(), prefetch / blocks)) & -128;
    const int64_t spacing = (dense_down_bytes() - plan->prefetch_bytes) / blocks;
    plan->prefetch_spacing = static_cast<int>(std::min<int64_t>(spacing, 1 << 30)) & -128;
    plan->prefetch_blocks = plan->prefetch_bytes == 0 ? 0 : blocks;
    return plan;
  }

  [[nodiscard]] std::optional<DirectPlan> direct_down(const DownPlan& streaming) const {
    const int tiles = ceil_div(experts.hidden, kTileRows);
    auto plan = direct(streaming.stream, step.top_k, 1, tiles);
    if (!plan) return plan;
    const int resident_warps = direct_down_warps(format.bits, format.span);
    // The streaming kernel is slow on rows of one stage.
    const int most_tokens = plan->grid.stages == 1 && is_fp8_with_wide_blocks(format.bits, format.span) ? 4 : 2;
    const bool pays = step.tokens <= most_tokens && keeps_memory_busy(*plan, step.tokens, resident_warps);
    if (tuning.direct_down.value_or(pays ? 1 : 0) == 0) return std::nullopt;
    plan->segment_stages = streaming.part_stages * streaming.segment_parts;
    plan->shared_bytes = spread_out(plan->shared_bytes, tiles * step.tokens, gpu);
    return plan;
  }
};

}  // namespace

std::optional<TilePlan> plan_tiles(const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning) {
  const Planner planner{step, gpu, tuning};
  const GateUpPlan gate_up = planner.gate_up();
  const std::optional<DirectPlan> direct_gate_up = planner.direct_gate_up(gate_up);
  const DownPlan down = planner.down(direct_gate_up.has_value());
  if (std::max(gate_up.stream.shared.bytes, down.stream.shared.bytes) > gpu.shared_bytes_per_block) {
    if (tuning.group_pairs || planner.group_pairs <= kSmallGroupPairs) return std::nullopt;
    Tuning smaller = tuning;
    smaller.group_pairs = kSmallGroupPairs;
    return plan_tiles(step, gpu, smaller);
  }
  TilePlan plan{gate_up, down};
  if (direct_gate_up) plan.gate_up = *direct_gate_up;
  if (const auto direct = planner.direct_down(down)) plan.down = *direct;
  return plan;
}

}  // namespace wd
