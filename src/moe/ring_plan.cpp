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
constexpr int kPrefetchKibibytes = 96;
constexpr int kOwnedTokens = 4;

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
    phase.has_extras = !is_plain(low) || !is_plain(high) || format.exceptions || experts.weight_on_input;
    phase.steps = low.columns / kRingStepColumns;
    phase.units = ceil_div(low.columns, unit_columns(format.bits));
    phase.boxes = ceil_div(low.columns * format.bits / 8, kBoxBytes);
    phase.scale_bytes = format.span == 0 ? 0 : dtype_bytes(low.scale_dtype);
    phase.zero_point_bytes = format.zero_points ? 4 : 0;
    const int notes = phase.has_extras ? kRowNotes : (format.span == 0 ? 0 : 1) + (format.zero_points ? 1 : 0);
    phase.note_table_bytes = notes * kNoteTableBytes;
    return phase;
  }

  // Strips of one tile are for steps that would otherwise leave teams idle.
  void share_out(RingPhase& phase, std::optional<int> tiles, std::optional<int> band) const {
    const int tile_rows = phase.gated ? kTileRows / 2 : kTileRows;
    const int rows = phase.halves[0].rows;
    const bool scarce = most_groups(step, group_pairs) * ceil_div(rows, tile_rows) < 5 * gpu.multiprocessors;
    phase.tiles = may_be_narrow ? tiles.value_or(scarce ? 1 : 2) : 2;
    phase.strip_rows = phase.tiles * tile_rows;
    phase.strips = ceil_div(rows, phase.strip_rows);
    phase.band_strips = band.value_or(kTeams);
  }

  // A block that owns its rows of y saves a second meeting of the grid, but reads every pair's neurons.
  [[nodiscard]] bool own_rows(RingPhase& phase) const {
    const int rows = std::max(8, ceil_div(experts.hidden, gpu.multiprocessors));
    phase.tiles = may_be_narrow ? tuning.ring_down_tiles.value_or(rows <= 2 * kTileRows ? 1 : 2) : 2;
    phase.band_strips = ceil_div(rows, phase.box_rows());
    phase.strip_rows = ceil_div(rows, phase.band_strips);
    phase.strips = ceil_div(experts.hidden, phase.strip_rows);
    const bool fits = phase.band_strips <= kTeams && own_output_bytes(phase) <= kOwnOutputBytes;
    return fits && tuning.ring_owned.value_or(step.tokens <= kOwnedTokens ? 1 : 0) != 0;
  }

  [[nodiscard]] int own_output_bytes(const RingPhase& down) const {
    return 4 * step.pairs() * down.band_strips * down.strip_rows;
  }

  // As wide as the target allows, and then even.
  void size_stages(RingPhase& phase) const {
    const int target = tuning.ring_stage.value_or(kStageKibibytes) << 10;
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
    plan.prefetch_bytes = tuning.ring_prefetch.value_or(kPrefetchKibibytes) << 10;
    plan.experiment = tuning.ring_experiment.value_or(0);

    const bool gated = experts.activation.gated();
    RingPhase& gate_up = plan.phases[kGateUpPhase] = phase_of(gated ? experts.gate : experts.up, experts.up);
    gate_up.gated = gated;
    share_out(gate_up, tuning.ring_up_tiles, tuning.ring_up_band);
    RingPhase& down = plan.phases[kDownPhase] = phase_of(experts.down, experts.down);
    down.owned = own_rows(down);
    if (!down.owned) share_out(down, tuning.ring_down_tiles, tuning.ring_down_band);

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
