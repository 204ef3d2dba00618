#include "cuda/experts/grouped/plan.h"

#include <algorithm>

#include "cuda/experts/smem_layout.h"
#include "format/formats.h"

namespace wd {
namespace {

constexpr int kLeastStageBytes = 45 << 10;
constexpr int kTaskBytes = 96 << 10;  // a block hears of its next task only as the one before lands
constexpr int kLeastBlockTasks = 6;

GroupedFormat grouped_format(const FormatInfo& format) {
  return GroupedFormat::of(format.bits, format.span, format.scale_dtype);
}

int group_pairs_of(const ExpertsStep& step, int code_version) {
  const int most = grouped_format(format_info(step.experts.format)).most_pairs(code_version);
  return std::min(most, round_up(std::max(step.pairs(), 1), 32));
}

struct Planner {
  const ExpertsStep& step;
  const GpuFacts& gpu;
  const GroupedPlan& plan;
  const Experts& experts = step.experts;
  const FormatInfo& format = format_info(experts.format);

  [[nodiscard]] GroupedStage lay_out(const GroupedPhase& phase, int width, int columns) const {
    const Matrix& matrix = phase.halves[0];
    // A stage may start inside a block, and a row's scales inside a word.
    const int blocks = std::min(((columns - 1) >> matrix.block_columns_log2) + 2, phase.last_block + 1);
    const int size = dtype_bytes(matrix.scale_dtype);
    GroupedStage stage{};
    stage.columns = columns;
    stage.weights = 2 * columns * width;
    stage.pitch = columns * format.bits / 8 + 16;
    stage.metadata = stage.weights + kGroupedTileRows * stage.pitch;
    stage.second_field = format.span == 0 ? 0 : round_up((blocks - 1) * size + 4, 4);
    const int second = format.zero_points ? 4 * blocks : (format.exceptions ? 8 : 0);
    stage.metadata_pitch = (stage.second_field + second + (phase.has_extras ? 8 : 0)) | 4;
    return stage;
  }

  // Memory prefers long runs of a row, so a stage is as wide as fits.
  [[nodiscard]] GroupedStage widest_stage(const GroupedPhase& phase, int width) const {
    const int turn = grouped_format(format).turn_columns(width);
    const int turns = ceil_div(phase.columns, turn);
    int most = 1;
    while (most < turns && lay_out(phase, width, (most + 1) * turn).bytes() <= plan.stage_bytes) ++most;
    return lay_out(phase, width, ceil_div(turns, ceil_div(turns, most)) * turn);
  }

  void share_out(GroupedPhase& phase, int rows) const {
    phase.tiles = ceil_div(rows, kGroupedTileRows);
    const int groups = std::max(std::min(step.pairs(), experts.count), step.pairs() / plan.group_pairs);
    const int64_t column_bytes = kGroupedTileRows * format.bits / 8 + 2 * step.pairs() / groups;
    const int64_t for_bytes = ceil_div<int64_t>(kTaskBytes, phase.columns * column_bytes);
    const int64_t for_balance = int64_t{groups} * phase.tiles / (kLeastBlockTasks * gpu.multiprocessors);
    const int tasks = ceil_div(phase.tiles, static_cast<int>(std::max<int64_t>(1, std::min(for_bytes, for_balance))));
    phase.task_tiles = ceil_div(phase.tiles, tasks);
    phase.group_tasks = FastDivisor::of(ceil_div(phase.tiles, phase.task_tiles));
    phase.blocks = std::min(gpu.multiprocessors, plan.most_groups * phase.group_tasks.divisor);
  }

  [[nodiscard]] GroupedPhase describe(TileRows rows, const Matrix& low, const Matrix& high) const {
    GroupedPhase phase{};
    phase.rows = rows;
    phase.halves[0] = low;
    phase.halves[1] = high;
    phase.lead = format.span == 0 ? 0 : low.column_offset % format.span;
    phase.columns = low.columns + phase.lead;
    phase.last_block = low.block_column(low.columns - 1);
    phase.wide =
        rows_are_wide(low, format.bits) && rows_are_wide(high, format.bits) && phase.lead * format.bits % 128 == 0;
    phase.has_extras = !is_plain(low) || !is_plain(high);
    for (int half = 0; half < 2; ++half) {
      const Matrix& matrix = phase.halves[half];
      const int last = experts.count - 1;
      if (matrix.scales.data != nullptr) {
        phase.scales_end[half] =
            matrix.scale_row(last, matrix.rows - 1) + (phase.last_block + 1) * dtype_bytes(matrix.scale_dtype);
      }
      if (matrix.bias.data != nullptr)
        phase.bias_end[half] = matrix.bias.at(last, matrix.rows - 1) + dtype_bytes(matrix.bias_dtype);
    }
    for (int warp = 0; warp < kGroupedConsumerWarps; ++warp)
      phase.warp_rows[warp] = phase.row_at(format.bits, 0, warp, 0, 0);
    for (int index = 0; index <= group_width_index(plan.group_pairs); ++index)
      phase.stages[index] = widest_stage(phase, group_width(index));
    return phase;
  }
};

}  // namespace

GroupedScratch GroupedScratch::of(const ExpertsStep& step, Workspace& workspace) {
  if (step.tokens == 0) return {};
  const Experts& experts = step.experts;
  // The portable code has the most groups, and Hopper's the largest.
  const int groups = most_groups(step, group_pairs_of(step, 80)) + 1;
  const int most_lead = std::max(format_info(experts.format).span - 8, 0);
  GroupedScratch scratch{};
  scratch.claimed_tasks = reinterpret_cast<uint32_t*>(workspace.take_bytes(2 * sizeof(uint32_t)));
  scratch.groups = workspace.take_bytes(int64_t{groups} * group_record_bytes(group_pairs_of(step, 90)));
  scratch.ordered_x = workspace.take(step.tokens, round_up(experts.hidden, kSwizzleColumns), WD_BF16);
  scratch.neurons = workspace.take(step.pairs(), round_up(experts.intermediate + most_lead, kSwizzleColumns), WD_BF16);
  scratch.pair_outputs = workspace.take(step.pairs(), experts.hidden, WD_F32);
  return scratch;
}

std::optional<GroupedPlan> plan_grouped(const ExpertsStep& step, const GpuFacts& gpu) {
  const Experts& experts = step.experts;
  GroupedPlan plan{};
  plan.group_pairs = group_pairs_of(step, gpu.code_version);
  plan.most_groups = most_groups(step, plan.group_pairs);
  plan.top_k = FastDivisor::of(step.top_k);
  const int room = gpu.shared_bytes_per_block - GroupedPlan::kQueueBytes;
  plan.stages = std::min(room / kLeastStageBytes, kMostGroupedStages);
  if (plan.stages < 2) return std::nullopt;
  plan.stage_bytes = room / plan.stages & -kStageAlignment;

  const Planner planner{step, gpu, plan};
  const bool gated = experts.activation.gated();
  plan.down = planner.describe(TileRows::kDown, experts.down, experts.down);
  planner.share_out(plan.down, experts.hidden);
  plan.gate_up =
      planner.describe(gated ? TileRows::kGateAndUp : TileRows::kUp, gated ? experts.gate : experts.up, experts.up);
  plan.gate_up.neuron_lead = plan.down.lead;
  plan.gate_up.neuron_places = round_up(plan.down.columns, kGroupedStepColumns);
  planner.share_out(plan.gate_up, plan.gate_up.neuron_places * (gated ? 2 : 1));

  const auto fits = [&](const GroupedStage& stage) { return stage.bytes() <= plan.stage_bytes; };
  if (!std::ranges::all_of(plan.gate_up.stages, fits) || !std::ranges::all_of(plan.down.stages, fits))
    return std::nullopt;
  return plan;
}

}  // namespace wd
