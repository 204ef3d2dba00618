#include "moe/tile_plan.h"

#include <algorithm>
#include <bit>

#include "format/formats.h"

namespace wd {
namespace {

constexpr int kSpreadSlots = 768;
constexpr int kDownSlots = 768;
constexpr int kCrowdedDownSlots = 1024;
constexpr int kSegmentsPerToken = 8;
constexpr int kSmallGroupPairs = 4;  // shrinks the table, where a small card has no room for it
constexpr int kPrefetchMebibytes = 8;
constexpr int kMostGridRows = 65535;
constexpr int kMostBlockItems = 1 << 19;  // what the kernel's quick division allows

struct Planner {
  const ExpertsStep& step;
  const GpuFacts& gpu;
  const Tuning& tuning;
  const Experts& experts = step.experts;
  const FormatInfo& format = format_info(experts.format);
  int ring_bytes = kRingStages * stage_bytes(format.bits);

  bool crowded = step.tokens > 1 && step.pairs() > 4 * experts.count;
  // At one token the down kernel starts soon enough by itself, and a prefetch only delays the gate/up weights.
  int64_t prefetch_bytes = int64_t{tuning.prefetch.value_or(step.tokens == 1 ? 0 : kPrefetchMebibytes)} << 20;
  int group_pairs = choose_group_pairs();
  int most_groups = wd::most_groups(step, group_pairs);

  // Larger groups read a popular expert less often, but take more slots, and make work that is harder to share out.
  [[nodiscard]] int choose_group_pairs() const {
    const bool widening_dominates = format.bits == 4 && step.tokens >= 32 && experts.count <= 256;
    const int wanted = crowded || widening_dominates ? 16 : std::min(step.tokens, 8);
    return static_cast<int>(std::bit_ceil<uint32_t>(tuning.group_pairs.value_or(wanted)));
  }

  [[nodiscard]] SharedLayout lay_out(int warps, int slots) const {
    return lay_out_shared(step, group_pairs, warps * ring_bytes, slots * kSlotBytes);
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
  int fit_warps(StreamPlan& stream, int slots, int slots_per_warp) const {
    const int room = gpu.shared_bytes_per_block - lay_out(0, 0).rings - slots * kSlotBytes;
    const int warp_bytes = ring_bytes + slots_per_warp * kSlotBytes;
    stream.warps = std::clamp(room / warp_bytes, 1, tuning.warps.value_or(kMaxTileWarps));
    return std::max(0, room - stream.warps * warp_bytes) / kSlotBytes;
  }

  // One expert's down weights, or 0 unless they are one run of bytes that can be prefetched.
  [[nodiscard]] int64_t dense_down_bytes() const {
    const Matrix& down = experts.down;
    const int64_t row_bytes = int64_t{down.columns} * format.bits / 8;
    return rows_are_wide(down, format.bits) && down.weights.row_stride == row_bytes ? row_bytes * down.rows : 0;
  }

  void add_prefetch(GateUpPlan& plan) const {
    const int64_t total = dense_down_bytes() == 0 ? 0 : prefetch_bytes;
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

    const int spare_slots = std::min(fit_warps(stream, 0, group_pairs), tuning.up_spread.value_or(kSpreadSlots));
    const int item_slots = stream.stages * group_pairs;
    plan.spread_items = std::min({spare_slots / item_slots, ceil_div(most_items, stream.blocks), stream.warps});
    stream.shared = lay_out(stream.warps, stream.warps * group_pairs + plan.spread_items * item_slots);
    add_prefetch(plan);
    return plan;
  }

  [[nodiscard]] DownPlan down() const {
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
    const int slots = std::min(fewest_slots + fit_warps(stream, fewest_slots, 0),
                               tuning.down_slots.value_or(crowded ? kCrowdedDownSlots : kDownSlots));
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

  // A block holds `matrices` tiles. Nothing keeps memory busy between blocks, so they must all start at once, or at
  // least run several to a multiprocessor.
  [[nodiscard]] std::optional<DirectPlan> direct(const StageGrid& grid, int matrices, int tiles, int blocks,
                                                 std::optional<int> forced) const {
    DirectPlan plan{};
    plan.grid = grid;
    plan.tiles = tiles;
    plan.warps = matrices * ceil_div(grid.stages, kDirectStages);
    if (plan.warps > kMaxDirectWarps || tiles > kMostGridRows) return std::nullopt;
    plan.buffers = round_up(DirectPlan::kSlots + matrices * grid.stages * kSlotBytes, kStageAlignment);
    plan.shared_bytes = plan.buffers + matrices * grid.stages * stage_bytes(format.bits);
    const int side_by_side = std::min(gpu.shared_bytes_per_block / plan.shared_bytes, kMaxDirectWarps / plan.warps);
    const bool pays = step.tokens == 1 && (side_by_side >= 3 || blocks <= side_by_side * gpu.multiprocessors);
    if (side_by_side == 0 || forced.value_or(pays ? 1 : 0) == 0) return std::nullopt;
    return plan;
  }

  [[nodiscard]] std::optional<DirectPlan> direct_gate_up(const GateUpPlan& streaming) const {
    auto plan = direct(streaming.stream, 1, streaming.tiles, streaming.tiles * step.pairs(), tuning.direct_up);
    if (!plan) return plan;
    plan->tile_rows = streaming.tile_neurons;
    const int64_t share = prefetch_bytes / step.pairs();
    plan->prefetch_bytes = static_cast<int>(std::min(dense_down_bytes(), share) / plan->tiles / 16 * 16);
    return plan;
  }

  [[nodiscard]] std::optional<DirectPlan> direct_down(const DownPlan& streaming) const {
    const int tiles = ceil_div(experts.hidden, kTileRows);
    auto plan = direct(streaming.stream, step.top_k, tiles, tiles * step.tokens, tuning.direct_down);
    if (!plan) return plan;
    plan->segment_stages = streaming.part_stages * streaming.segment_parts;
    // Blocks start wherever there is room first. Asking for over half of the memory keeps two off one multiprocessor.
    if (tiles * step.tokens <= gpu.multiprocessors) {
      plan->shared_bytes = std::max(plan->shared_bytes, gpu.shared_bytes_per_block / 2 + 1024);
    }
    return plan;
  }
};

}  // namespace

std::optional<TilePlan> plan_tiles(const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning) {
  const Planner planner{step, gpu, tuning};
  const GateUpPlan gate_up = planner.gate_up();
  const DownPlan down = planner.down();
  if (std::max(gate_up.stream.shared.bytes, down.stream.shared.bytes) > gpu.shared_bytes_per_block) {
    if (tuning.group_pairs || planner.group_pairs <= kSmallGroupPairs) return std::nullopt;
    Tuning smaller = tuning;
    smaller.group_pairs = kSmallGroupPairs;
    return plan_tiles(step, gpu, smaller);
  }
  TilePlan plan{gate_up, down};
  if (const auto direct = planner.direct_gate_up(gate_up)) plan.gate_up = *direct;
  if (const auto direct = planner.direct_down(down)) plan.down = *direct;
  return plan;
}

}  // namespace wd
