#include "moe/ring_plan.h"

#include <algorithm>
#include <bit>

#include "format/formats.h"

namespace wd {
namespace {

constexpr int kLeastSharedBytes = 200 << 10;  // holds the largest table beside the largest stage
constexpr int kMemberBytes = 10 << 10;        // the most that the table's lists of pairs may take
constexpr int kOwnOutputBytes = 16 << 10;
constexpr int kStageKibibytes = 32;
constexpr int kHeadKibibytes = 48;
constexpr int kOwnedTokens = 4;
constexpr int kInputPercent = 25;

// Whether a tensor map can describe the matrix, and no warp's quarter of a unit starts inside a span of columns.
bool is_readable(const Matrix& matrix, const FormatInfo& format) {
  const int span = std::min(format.span, unit_columns(format.bits) / kTeamWarps);
  return rows_are_wide(matrix, format.bits) && matrix.columns % kRingStepColumns == 0 &&
         matrix.weights.expert_stride >= matrix.weights.row_stride * (matrix.rows - 1) + 1 &&
         matrix.weights.expert_stride < int64_t{1} << 40 && (span == 0 || matrix.column_offset % span == 0);
}

struct Planner {
  const ExpertsStep& step;
  const GpuFacts& gpu;
  const Tuning& tuning;
  const Experts& experts = step.experts;
  const FormatInfo& format = format_info(experts.format);
  int group_pairs = choose_group_pairs();
  bool may_be_narrow = group_pairs <= 8;

  [[nodiscard]] int choose_group_pairs() const {
    const int wanted = tuning.ring_group_pairs.value_or(std::min(step.tokens, kMaxGroupPairs));
    auto pairs = static_cast<int>(std::bit_ceil<uint32_t>(wanted));
    while (pairs > 8 && 2 * pairs * most_groups(step, pairs) > kMemberBytes) pairs /= 2;
    return pairs;
  }

  [[nodiscard]] RingPhase phase_of(const Matrix& low, const Matrix& high) const {
    RingPhase phase{};
    phase.halves[0] = low;
    phase.halves[1] = high;
    phase.has_extras = !is_plain(low) || !is_plain(high) || experts.weight_on_input;
    phase.steps = low.columns / kRingStepColumns;
    phase.units = ceil_div(low.columns, unit_columns(format.bits));
    phase.scale_bytes = format.span == 0 ? 0 : dtype_bytes(low.scale_dtype);
    phase.zero_point_bytes = format.zero_points ? 4 : 0;
    phase.exception_bytes = format.exceptions ? 16 : 0;
    const bool has_second = format.zero_points || format.exceptions;
    const int notes = phase.has_extras ? kRowNotes : (format.span == 0 ? 0 : 1) + (has_second ? 1 : 0);
    phase.note_table_bytes = notes * kNoteTableBytes;
    return phase;
  }

  // Strips of one tile are for steps that would otherwise leave teams idle.
  void share_out(RingPhase& phase, std::optional<int> tiles) const {
    const int tile_rows = phase.gated ? kTileRows / 2 : kTileRows;
    const int rows = phase.halves[0].rows;
    const bool scarce = most_groups(step, group_pairs) * ceil_div(rows, tile_rows) < 5 * gpu.multiprocessors;
    phase.tiles = may_be_narrow ? tiles.value_or(scarce ? 1 : 2) : 2;
    phase.strip_rows = phase.tiles * tile_rows;
    phase.strips = ceil_div(rows, phase.strip_rows);
    phase.band_strips = kTeams;
  }

  // A block that owns its rows of y saves a second meeting of the grid, but reads every pair's neurons.
  [[nodiscard]] bool own_rows(RingPhase& phase) const {
    const int rows = std::max(8, ceil_div(experts.hidden, gpu.multiprocessors));
    phase.tiles = may_be_narrow ? tuning.ring_down_tiles.value_or(rows <= 2 * kTileRows ? 1 : 2) : 2;
    phase.band_strips = ceil_div(rows, phase.box_rows());
    phase.strip_rows = ceil_div(rows, phase.band_strips);
    phase.strips = ceil_div(experts.hidden, phase.strip_rows);
    const bool fits = phase.band_strips <= kTeams && own_output_bytes(phase) <= kOwnOutputBytes;
    return fits && tuning.ring_owned.value_or(step.tokens <= kOwnedTokens && format.bits > 8 ? 1 : 0) != 0;
  }

  [[nodiscard]] int own_output_bytes(const RingPhase& down) const {
    return 4 * step.pairs() * down.band_strips * down.strip_rows;
  }

  // The first pairs' experts are sure to be read. Each block takes a slice, and the slices are spread over the matrix.
  void add_head(RingPlan& plan, const Matrix& matrix) const {
    plan.head_pairs_log2 = std::bit_width<uint32_t>(std::min(step.pairs(), 32)) - 1;
    const int64_t row_bytes = matrix.columns * format.bits / 8;
    const int64_t bytes = matrix.weights.row_stride * (matrix.rows - 1) + row_bytes;
    const int64_t spacing = bytes / ceil_div(gpu.multiprocessors, 1 << plan.head_pairs_log2);
    plan.head_spacing = static_cast<int>(std::min<int64_t>(spacing, 1 << 30)) & -128;
    const bool is_dense = matrix.weights.row_stride <= 2 * row_bytes;
    plan.head_bytes = is_dense ? std::min(tuning.ring_head.value_or(kHeadKibibytes) << 10, plan.head_spacing) : 0;
  }

  // Memory prefers long runs of a row, so a stage has only as many strips as it takes to outweigh its inputs. It is
  // then as wide as the target allows.
  void size_stages(RingPhase& phase) const {
    const int target = tuning.ring_stage.value_or(kStageKibibytes) << 10;
    const int strip_bytes = phase.box_rows() * unit_bytes(format.bits);
    for (int size = 0; 1 << size <= group_pairs; ++size) {
      const int input_bytes = 2 * unit_columns(format.bits) << size;
      const int for_inputs = ceil_div(100 * input_bytes, tuning.ring_inputs.value_or(kInputPercent) * strip_bytes);
      const int for_target = ceil_div(target * 3 / 4, strip_bytes * phase.units);
      const auto wanted = static_cast<int>(std::bit_ceil<uint32_t>(std::max(for_inputs, for_target)));
      phase.most_strips[size] = static_cast<uint8_t>(std::min(phase.band_strips, wanted));
    }
    for (int strips = 1; strips <= phase.band_strips; ++strips) {
      for (int size = 0; 1 << size <= group_pairs; ++size) {
        const int unit = strips * phase.box_rows() * unit_bytes(format.bits) + (unit_columns(format.bits) << size);
        const int stages = ceil_div(phase.units, std::max(1, (target + unit / 4) / unit));
        phase.stage_units[strips - 1][size] = static_cast<uint8_t>(ceil_div(phase.units, stages));
      }
    }
  }

  [[nodiscard]] RingPlan plan() const {
    RingPlan plan{};
    plan.launch = tuning.ring_launches.value_or(1) == 1 ? RingLaunch::kWhole : RingLaunch::kGateUp;
    plan.group_log2 = std::countr_zero(static_cast<uint32_t>(group_pairs));
    plan.top_k = FastDivisor::of(step.top_k);
    plan.blocks = FastDivisor::of(gpu.multiprocessors);
    plan.experiment = tuning.ring_experiment.value_or(0);

    const bool gated = experts.activation.gated();
    RingPhase& gate_up = plan.phases[kGateUpPhase] = phase_of(gated ? experts.gate : experts.up, experts.up);
    gate_up.gated = gated;
    share_out(gate_up, tuning.ring_up_tiles);
    add_head(plan, gate_up.halves[0]);
    RingPhase& down = plan.phases[kDownPhase] = phase_of(experts.down, experts.down);
    down.owned = own_rows(down);
    if (!down.owned) share_out(down, tuning.ring_down_tiles);

    const int slot_bytes = down.owned ? own_output_bytes(down) : 0;
    const int room =
        gpu.shared_bytes_per_block - kTableOffset - lay_out_shared(step, group_pairs, 0, 0).rings - slot_bytes;
    plan.ring_bytes = std::min(room >> 10, tuning.ring_size.value_or(room >> 10)) << 10;
    for (RingPhase& phase : plan.phases) {
      size_stages(phase);
      plan.ring_bytes = std::max(plan.ring_bytes, fit_stages(phase, room & -kStageAlignment));
    }
    plan.shared = lay_out_shared(step, group_pairs, plan.ring_bytes, slot_bytes);
    return plan;
  }

  // Narrows any stage that would take over half of the room, and returns the bytes of the largest.
  int fit_stages(RingPhase& phase, int room) const {
    int largest = 0;
    for (int strips = 1; strips <= phase.band_strips; ++strips) {
      for (int size = 0; 1 << size <= group_pairs; ++size) {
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

std::optional<RingPlan> plan_ring(const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning) {
  const Experts& experts = step.experts;
  const FormatInfo& format = format_info(experts.format);
  const bool readable = is_readable(experts.up, format) && is_readable(experts.down, format) &&
                        (!experts.activation.gated() || is_readable(experts.gate, format));
  const bool fits = gpu.shared_bytes_per_block >= kLeastSharedBytes && experts.hidden <= kWidestRingLayer;
  if (!readable || !fits || tuning.ring == 0) return std::nullopt;
  return Planner{step, gpu, tuning}.plan();
}

}  // namespace wd
