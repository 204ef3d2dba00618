#include "cuda/experts/grouped/plan.h"

#include <algorithm>

#include "cuda/experts/smem_layout.h"
#include "format/formats.h"

namespace wd {
namespace {

constexpr int kTaskBytes = 96 << 10;  // a block hears of its next task only as it starts the one before
constexpr int kLeastBlockTasks = 6;
constexpr int kMostNarrowMeanPairs = 64;
constexpr int kGuessedBoxes = 4;
constexpr int64_t kSlabBytes = int64_t{512} << 20;
constexpr int kStripeKibibytes = 8 << 10;
constexpr int64_t kLeastStripedBytes = 24 << 20;  // fewer outputs stay in L2 anyway
constexpr int kLeastWeightsPerOutput = 12;        // in down, or the sum falls behind it
constexpr int kSumSharedBytes = 2 << 10;          // that the driver sets aside for two blocks of the sum

int64_t least_slab_bytes(const ExpertsStep& step) { return int64_t{step.pairs()} * kSlabStepColumns * sizeof(float); }

// Slabs are as few as fit, and about equal.
int slab_columns_of(const ExpertsStep& step) {
  const int64_t steps = ceil_div(step.experts.hidden, kSlabStepColumns);
  const int64_t slabs = ceil_div(steps, std::max<int64_t>(1, kSlabBytes / least_slab_bytes(step)));
  return static_cast<int>(ceil_div(steps, slabs)) * kSlabStepColumns;
}

GroupedLoop loop_of(const ExpertsStep& step, int code_version) {
  const FormatInfo& format = format_info(step.experts.format);
  return GroupedLoop::of(format.bits, format.span, format.scale_dtype, code_version);
}

// Taller tiles gain nothing on a layer that only the lower ones cut evenly.
GroupedLoop choose_loop(const ExpertsStep& step, int code_version) {
  const GroupedLoop wide = loop_of(step, code_version);
  const GroupedLoop narrow = wide.narrowed(step.pairs() <= kMostNarrowMeanPairs * step.experts.count);
  const int rows = step.experts.hidden;
  return rows % wide.tile_rows() == 0 && rows % narrow.tile_rows() != 0 ? wide : narrow;
}

int group_pairs_of(const ExpertsStep& step, const GroupedLoop& loop) {
  return std::min(loop.most_pairs(), round_up(step.pairs(), kGroupWidthStep));
}

bool is_word(const uint8_t* address) { return reinterpret_cast<uintptr_t>(address) % 4 == 0; }

bool has_scales_in_words(const Matrix& matrix) {
  return is_word(matrix.scales.data) && matrix.scales.row_stride % 4 == 0 && matrix.scales.expert_stride % 4 == 0;
}

struct Planner {
  const ExpertsStep& step;
  const GpuFacts& gpu;
  const GroupedPlan& plan;
  const Experts& experts = step.experts;
  const FormatInfo& format = format_info(experts.format);
  int tile_rows = plan.loop.tile_rows();
  int groups = std::max(std::min(step.pairs(), experts.count), step.pairs() / plan.group_pairs);  // about

  [[nodiscard]] BoxMetadata lay_out_metadata(const GroupedPhase& phase) const {
    const Matrix& matrix = phase.halves[0];
    BoxMetadata metadata{};
    if (format.span != 0) {
      const int columns = plan.loop.box_columns();
      const int size = dtype_bytes(matrix.scale_dtype);
      const int whole_bytes = (columns >> matrix.block_columns_log2) * size;
      const bool aligned =
          whole_bytes != 0 && whole_bytes % 4 == 0 && matrix.column_offset == phase.lead && !phase.skewed;
      // Otherwise a box may start inside a block, and a row's scales inside a word.
      const int blocks = std::min(ceil_div(columns, format.span), ((columns - 1) >> matrix.block_columns_log2) + 2);
      metadata.exceptions = aligned ? whole_bytes : round_up((blocks - 1) * size + 4, 4);
      metadata.zero_point_pitch = format.zero_points ? 4 * blocks : 0;
    }
    metadata.extras = metadata.exceptions + (format.exceptions ? 8 : 0);
    const int row_bytes = metadata.extras + (phase.has_extras ? 8 : 0);
    metadata.pitch = row_bytes == 0 ? 0 : row_bytes | 4;
    metadata.zero_points = tile_rows * metadata.pitch;
    metadata.bytes = metadata.zero_points + tile_rows / 8 * metadata.zero_point_pitch;
    return metadata;
  }

  // Takes as many buffers as fit, those for the weights first.
  [[nodiscard]] GroupedLayout lay_out() const {
    GroupedLayout layout{};
    layout.metadata_bytes = std::max(plan.gate_up.metadata.bytes, plan.down.metadata.bytes);
    const int room = gpu.shared_bytes_per_block - (plan.stripe_tasks != 0 ? kSumSharedBytes : 0);
    for (int buffers = 2 * kMostBuffers; buffers >= 4; --buffers) {
      layout.input_buffers = buffers / 2;
      layout.box_buffers = buffers - layout.input_buffers;
      layout.inputs_offset = layout.box_buffers * plan.loop.box_bytes();
      layout.metadata_offset = layout.inputs_offset + layout.input_buffers * plan.loop.input_stage_bytes();
      layout.tasks_offset = layout.metadata_offset + layout.box_buffers * layout.metadata_bytes;
      if (layout.shared_bytes() <= room) break;
    }
    return layout;
  }

  [[nodiscard]] int choose_stripe_tasks(const Tuning& tuning) const {
    const int64_t column_bytes = step.pairs() * int64_t{sizeof(float)};
    const bool pays = column_bytes * experts.hidden >= kLeastStripedBytes &&
                      kLeastWeightsPerOutput * int64_t{step.pairs()} <= int64_t{experts.count} * experts.intermediate;
    const int64_t bytes = int64_t{tuning.stripe.value_or(pays ? kStripeKibibytes : 0)} << 10;
    if (bytes == 0 || !plan.loop.has_room_for_sums() || plan.slab_columns < experts.hidden) return 0;
    const int tasks = plan.down.group_tasks.divisor;
    const int for_bytes = static_cast<int>(bytes / (column_bytes * plan.down.task_tiles * tile_rows));
    const int wanted = std::max(for_bytes, ceil_div(tasks, kMostStripes));
    return wanted < tasks ? wanted : 0;
  }

  void share_out(GroupedPhase& phase) const {
    phase.end_tile = ceil_div(phase.padded_rows, phase.gated() ? phase.half_rows : tile_rows);
    const int tiles =
        phase.rows == TileRows::kDown ? std::min(plan.slab_columns / tile_rows, phase.end_tile) : phase.end_tile;
    const int64_t column_bytes = tile_rows * format.bits / 8 + 2 * step.pairs() / groups;
    const int64_t for_bytes = ceil_div<int64_t>(kTaskBytes, phase.columns * column_bytes);
    const int64_t for_balance = int64_t{groups} * tiles / (int64_t{kLeastBlockTasks} * gpu.multiprocessors);
    const int tasks = ceil_div(tiles, static_cast<int>(std::max<int64_t>(1, std::min(for_bytes, for_balance))));
    phase.task_tiles = ceil_div(tiles, tasks);
    phase.group_tasks = FastDivisor::of(ceil_div(tiles, phase.task_tiles));
  }

  [[nodiscard]] GroupedPhase plan_phase(TileRows rows, const Matrix& low, const Matrix& high, int row_lead) const {
    GroupedPhase phase{};
    phase.rows = rows;
    phase.half_rows = tile_rows / 2;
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
    phase.straddles = low.weights.row_stride % kSwizzleBytes != 0;
    phase.skewed = !has_scales_in_words(low) || !has_scales_in_words(high);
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
    phase.plain =
        phase.by_tma && std::ranges::all_of(phase.scales_end, is_word) && std::ranges::all_of(phase.bias_end, is_word);
    phase.metadata = lay_out_metadata(phase);
    share_out(phase);
    return phase;
  }
};

}  // namespace

GroupedPhase GroupedPhase::slab(int first, int count) const {
  GroupedPhase phase = *this;
  phase.first_tile = first / (2 * half_rows);
  phase.end_tile = std::min((first + count) / (2 * half_rows), end_tile);
  phase.group_tasks = FastDivisor::of(ceil_div(phase.end_tile - phase.first_tile, task_tiles));
  return phase;
}

GroupedScratch GroupedScratch::of(const ExpertsStep& step, Workspace& workspace) {
  if (step.tokens == 0) return {};
  const Experts& experts = step.experts;
  // Room for the most groups that any build has, each as large as any.
  const int least_pairs =
      std::min(group_pairs_of(step, loop_of(step, 80)), group_pairs_of(step, loop_of(step, 90).narrowed(true)));
  const int groups = most_groups(step, least_pairs) + 1;
  const int most_lead = std::max(format_info(experts.format).span - 8, 0);
  GroupedScratch scratch{};
  scratch.counts = reinterpret_cast<GroupedCounts*>(workspace.take_bytes(sizeof(GroupedCounts)));
  scratch.claimed_tasks =
      reinterpret_cast<uint32_t*>(workspace.take_bytes(most_grouped_launches(experts) * sizeof(uint32_t)));
  scratch.stripe_counts = reinterpret_cast<uint32_t*>(workspace.take_bytes(kMostStripes * sizeof(uint32_t)));
  scratch.groups = workspace.take_bytes(int64_t{groups} * group_record_bytes(group_pairs_of(step, loop_of(step, 90))));
  scratch.ordered_x = workspace.take(step.tokens, round_up(experts.hidden, kSwizzleColumns), WD_BF16);
  scratch.neurons = workspace.take(step.pairs(), round_up(experts.intermediate + most_lead, kSwizzleColumns), WD_BF16);
  // Fewer tokens may have larger slabs, and must not need more room.
  const int64_t row_bytes = round_up(experts.hidden, kGroupedStepColumns) * sizeof(float);
  const int64_t room = std::min(step.pairs() * row_bytes, std::max(kSlabBytes, least_slab_bytes(step)));
  const int64_t slab_row_bytes = int64_t{slab_columns_of(step)} * sizeof(float);
  scratch.pair_outputs = {workspace.take_bytes(room), std::min(row_bytes, slab_row_bytes), WD_F32};
  return scratch;
}

std::optional<GroupedPlan> plan_grouped(const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning) {
  const Experts& experts = step.experts;
  GroupedPlan plan{};
  plan.loop = choose_loop(step, gpu.code_version);
  plan.group_pairs = group_pairs_of(step, plan.loop);
  plan.most_groups = most_groups(step, plan.group_pairs);
  plan.top_k = FastDivisor::of(step.top_k);
  plan.slab_columns = slab_columns_of(step);
  const Planner planner{step, gpu, plan};
  plan.down = planner.plan_phase(TileRows::kDown, experts.down, experts.down, 0);
  plan.gate_up = experts.activation.gated()
                     ? planner.plan_phase(TileRows::kGateAndUp, experts.gate, experts.up, plan.down.lead)
                     : planner.plan_phase(TileRows::kUp, experts.up, experts.up, plan.down.lead);
  plan.stripe_tasks = planner.choose_stripe_tasks(tuning);
  plan.layout = planner.lay_out();
  const bool guesses = plan.gate_up.by_tma && step.pairs() >= 2 * experts.count;
  plan.guessed_boxes = guesses ? std::min(plan.gate_up.boxes, kGuessedBoxes) : 0;
  if (plan.layout.shared_bytes() > gpu.shared_bytes_per_block) return std::nullopt;
  return plan;
}

}  // namespace wd
