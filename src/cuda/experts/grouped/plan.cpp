#include "cuda/experts/grouped/plan.h"

#include <algorithm>

#include "cuda/experts/smem_layout.h"
#include "format/formats.h"

namespace wd {
namespace {

constexpr int kTaskBytes = 96 << 10;  // a block hears of its next task only as it starts the one before
constexpr int kLeastBlockTasks = 6;

GroupedLoop loop_of(const ExpertsStep& step, int code_version) {
  const FormatInfo& format = format_info(step.experts.format);
  return GroupedLoop::of(format.bits, format.span, format.scale_dtype, code_version);
}

int group_pairs_of(const ExpertsStep& step, int code_version) {
  return std::min(loop_of(step, code_version).most_pairs(), round_up(step.pairs(), kGroupWidthStep));
}

struct Planner {
  const ExpertsStep& step;
  const GpuFacts& gpu;
  const GroupedPlan& plan;
  const Experts& experts = step.experts;
  const FormatInfo& format = format_info(experts.format);
  int groups = std::max(std::min(step.pairs(), experts.count), step.pairs() / plan.group_pairs);  // about

  [[nodiscard]] BoxMetadata lay_out_metadata(const GroupedPhase& phase) const {
    const Matrix& matrix = phase.halves[0];
    BoxMetadata metadata{};
    if (format.span != 0) {
      // A box may start inside a block, and a row's scales inside a word.
      const int columns = kSwizzleBytes * 8 / format.bits;
      const int blocks = std::min(ceil_div(columns, format.span), ((columns - 1) >> matrix.block_columns_log2) + 2);
      metadata.exceptions = round_up((blocks - 1) * dtype_bytes(matrix.scale_dtype) + 4, 4);
      metadata.zero_point_pitch = format.zero_points ? 4 * blocks : 0;
    }
    metadata.extras = metadata.exceptions + (format.exceptions ? 8 : 0);
    const int row_bytes = metadata.extras + (phase.has_extras ? 8 : 0);
    metadata.pitch = row_bytes == 0 ? 0 : row_bytes | 4;
    metadata.zero_points = kGroupedTileRows * metadata.pitch;
    metadata.bytes = metadata.zero_points + kGroupedTileRows / 8 * metadata.zero_point_pitch;
    return metadata;
  }

  // Takes as many buffers as fit, those for the weights first.
  void lay_out(GroupedPhase& phase) const {
    phase.metadata = lay_out_metadata(phase);
    for (int buffers = 2 * kMostBuffers; buffers >= 4; --buffers) {
      phase.input_buffers = buffers / 2;
      phase.box_buffers = buffers - phase.input_buffers;
      phase.inputs_offset = phase.box_buffers * kWeightBoxBytes;
      phase.metadata_offset =
          phase.inputs_offset + phase.input_buffers * loop_of(step, gpu.code_version).input_stage_bytes();
      phase.tasks_offset = phase.metadata_offset + phase.box_buffers * phase.metadata.bytes;
      if (phase.shared_bytes() <= gpu.shared_bytes_per_block) return;
    }
  }

  void share_out(GroupedPhase& phase) const {
    phase.tiles = ceil_div(phase.padded_rows, phase.gated() ? kGroupedHalfRows : kGroupedTileRows);
    const int64_t column_bytes = kGroupedTileRows * format.bits / 8 + 2 * step.pairs() / groups;
    const int64_t for_bytes = ceil_div<int64_t>(kTaskBytes, phase.columns * column_bytes);
    const int64_t for_balance = int64_t{groups} * phase.tiles / (int64_t{kLeastBlockTasks} * gpu.multiprocessors);
    const int tasks = ceil_div(phase.tiles, static_cast<int>(std::max<int64_t>(1, std::min(for_bytes, for_balance))));
    phase.task_tiles = ceil_div(phase.tiles, tasks);
    phase.group_tasks = FastDivisor::of(ceil_div(phase.tiles, phase.task_tiles));
    phase.blocks = std::min(gpu.multiprocessors, plan.most_groups * phase.group_tasks.divisor);
  }

  [[nodiscard]] GroupedPhase plan_phase(TileRows rows, const Matrix& low, const Matrix& high, int row_lead) const {
    GroupedPhase phase{};
    phase.rows = rows;
    phase.halves[0] = low;
    phase.halves[1] = high;
    phase.lead = format.span == 0 ? 0 : low.column_offset % format.span;
    phase.columns = low.columns + phase.lead;
    phase.row_lead = row_lead;
    phase.padded_rows = round_up(low.rows + row_lead, kGroupedStepColumns);
    phase.last_block = low.block_column(low.columns - 1);
    phase.boxes = ceil_div(round_up(phase.columns, kSwizzleColumns) / 8 * format.bits, kSwizzleBytes);
    phase.wide =
        rows_are_wide(low, format.bits) && rows_are_wide(high, format.bits) && phase.lead * format.bits % 128 == 0;
    phase.by_tma = has_tma(gpu.code_version) && phase.wide && fits_tensor_map(low, format.bits) &&
                   fits_tensor_map(high, format.bits);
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
    lay_out(phase);
    share_out(phase);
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
  scratch.pair_outputs = workspace.take(step.pairs(), round_up(experts.hidden, kGroupedStepColumns), WD_F32);
  return scratch;
}

std::optional<GroupedPlan> plan_grouped(const ExpertsStep& step, const GpuFacts& gpu) {
  const Experts& experts = step.experts;
  GroupedPlan plan{};
  plan.group_pairs = group_pairs_of(step, gpu.code_version);
  plan.most_groups = most_groups(step, plan.group_pairs);
  plan.top_k = FastDivisor::of(step.top_k);
  const Planner planner{step, gpu, plan};
  plan.down = planner.plan_phase(TileRows::kDown, experts.down, experts.down, 0);
  plan.gate_up = experts.activation.gated()
                     ? planner.plan_phase(TileRows::kGateAndUp, experts.gate, experts.up, plan.down.lead)
                     : planner.plan_phase(TileRows::kUp, experts.up, experts.up, plan.down.lead);
  if (std::max(plan.gate_up.shared_bytes(), plan.down.shared_bytes()) > gpu.shared_bytes_per_block) return std::nullopt;
  return plan;
}

}  // namespace wd
