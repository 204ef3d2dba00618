#include "moe/tile_plan.h"

#include <algorithm>

#include "format/formats.h"

namespace wd {
namespace {

constexpr int kSharedBytesKeptByDriver = 1024;  // for each block
constexpr int kMaxBatchPairs = 32;
constexpr int kMaxSpreadSlots = 512;
constexpr int kSegmentsPerToken = 8;

struct Planner {
  const ExpertsStep& step;
  const GpuFacts& gpu;
  const Tuning& tuning;
  const Experts& experts = step.experts;
  const FormatInfo& format = format_info(experts.format);
  int ring_bytes = kRingStages * stage_bytes(format.bits);
  int table_bytes = TableLayout(experts.count, step.pairs()).bytes;

  [[nodiscard]] StreamPlan stream_of(const Matrix& matrix) const {
    StreamPlan stream{};
    stream.lead = format.span == 0 ? 0 : matrix.column_offset % format.span;
    stream.stages = ceil_div(matrix.columns + stream.lead, stage_columns(format.bits));
    stream.wide = rows_are_wide(matrix, format.bits) && stream.lead * format.bits % 128 == 0;
    stream.evict_first = tuning.evict_first.value_or(1) != 0;
    return stream;
  }

  void lay_out(StreamPlan& stream, int slots) const {
    stream.slots_offset = stream.warps * ring_bytes;
    stream.table_offset = stream.slots_offset + slots * kSlotBytes;
    stream.shared_bytes = stream.table_offset + table_bytes;
  }

  // The warps meet after every item, so they should have equally many stages; and two blocks should fit side by side.
  static int warps_for(int stages) {
    int best = std::min(stages, 8);
    const auto turns = [&](int warps) { return round_up(stages, warps); };
    for (int warps = best - 1; warps >= 4; --warps) {
      if (turns(warps) < turns(best)) best = warps;
    }
    return best;
  }

  void add_prefetch(GateUpPlan& plan) const {
    const Matrix& down = experts.down;
    const int64_t row_bytes = int64_t{down.columns} * format.bits / 8;
    const bool dense = rows_are_wide(down, format.bits) && down.weights.row_stride == row_bytes;
    const int64_t total = int64_t{tuning.prefetch.value_or(12)} << 20;
    const int64_t each = round_up<int64_t>(total / (int64_t{plan.stream.blocks} * plan.stream.warps), 1024);
    plan.prefetch_bytes = dense ? static_cast<int>(each) : 0;
    const int64_t count = dense && each > 0 ? ceil_div(row_bytes * down.rows, each) : 1;
    plan.prefetches_per_expert = FastDivisor::of(static_cast<int>(std::min<int64_t>(count, 1 << 30)));
  }

  [[nodiscard]] GateUpPlan gate_up() const {
    GateUpPlan plan{};
    StreamPlan& stream = plan.stream = stream_of(experts.up);
    const bool gated = experts.activation.gated();
    stream.wide = stream.wide && (!gated || rows_are_wide(experts.gate, format.bits));
    stream.warps = std::min(stream.stages, tuning.up_warps.value_or(warps_for(stream.stages)));
    plan.tiles = FastDivisor::of(ceil_div(experts.intermediate, gated ? kTileRows / 2 : kTileRows));
    plan.batch_pairs = std::min(kMaxBatchPairs, round_up(step.tokens, 8));
    for (;; plan.batch_pairs -= 8) {
      lay_out(stream, 2 * stream.warps * plan.batch_pairs);
      if (stream.shared_bytes <= gpu.shared_bytes_per_block || plan.batch_pairs == 8) break;
    }
    const int fit = gpu.shared_bytes_per_multiprocessor / (stream.shared_bytes + kSharedBytesKeptByDriver);
    const int side_by_side = std::max(1, std::min(fit, tuning.up_blocks.value_or(kMaxTileWarps / stream.warps)));
    const int most_items = std::min(experts.count, step.pairs()) * plan.tiles.divisor;
    stream.blocks = std::min(most_items, gpu.multiprocessors * side_by_side);
    plan.run_log2 = tuning.up_run.value_or(2);
    plan.release_late = tuning.release_late.value_or(0) != 0;
    add_prefetch(plan);
    return plan;
  }

  [[nodiscard]] DownPlan down() const {
    DownPlan plan{};
    StreamPlan& stream = plan.stream = stream_of(experts.down);
    // Tiles are made shorter where that gives every multiprocessor the same number of bytes.
    const int waves = ceil_div(experts.hidden, kTileRows * gpu.multiprocessors);
    plan.tile_rows = tuning.down_rows.value_or(std::max(8, ceil_div(experts.hidden, waves * gpu.multiprocessors)));
    stream.blocks = ceil_div(ceil_div(experts.hidden, plan.tile_rows), waves);

    const int segments = tuning.down_segments.value_or(std::max(1, kSegmentsPerToken / step.top_k));
    const int segment_stages = ceil_div(stream.stages, segments);
    // With few experts there is too little to share out, so each stage becomes a part.
    const bool spread = step.pairs() * stream.stages <= kMaxSpreadSlots && tuning.down_spread.value_or(1) != 0;
    plan.part_stages = spread ? 1 : segment_stages;
    plan.segment_parts = spread ? segment_stages : 1;
    plan.parts = FastDivisor::of(ceil_div(stream.stages, plan.part_stages));

    const int slots = step.pairs() * plan.parts.divisor;
    const int fit = (gpu.shared_bytes_per_block - slots * kSlotBytes - table_bytes) / ring_bytes;
    stream.warps = std::max(1, std::min(fit, tuning.down_warps.value_or(kMaxTileWarps)));
    lay_out(stream, slots);
    return plan;
  }
};

}  // namespace

bool rows_are_wide(const Matrix& matrix, int bits) {
  const Plane& weights = matrix.weights;
  return reinterpret_cast<uintptr_t>(weights.data) % 16 == 0 && weights.expert_stride % 16 == 0 &&
         weights.row_stride % 16 == 0 && matrix.columns * bits % 128 == 0;
}

std::optional<TilePlan> plan_tiles(const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning) {
  const Planner planner{step, gpu, tuning};
  const TilePlan plan{planner.gate_up(), planner.down()};
  if (std::max(plan.gate_up.stream.shared_bytes, plan.down.stream.shared_bytes) > gpu.shared_bytes_per_block) {
    return std::nullopt;
  }
  return plan;
}

}  // namespace wd
