// A team of four warps: it multiplies the strips that fall to it, adds up its warps' sums in order, and stores each
// pair's neurons, or its weighted share of y.
#pragma once

#include "cuda/ring_loaders.cuh"
#include "cuda/ring_multiply.cuh"

namespace wd::cuda {

template <class Codec>
class Team {
 public:
  // The warps of one scheduler take different quarters, since a short row's last quarters are empty.
  __device__ Team(const ExpertsStep& step, const RingPlan& plan, const RingTable& table, int warp)
      : step_(step),
        plan_(plan),
        table_(table),
        team_(uint32_t(warp) / kTeamWarps),
        quarter_(uint32_t(warp + team_) % kTeamWarps) {}

  __device__ __forceinline__ void run() {
    bool owes_neurons = plan_.launch == RingLaunch::kWhole;
    for (;;) {
      queue_.wait_until_described();
      const Band band = queue_.band();
      if (band.kind != kGateUpStage && owes_neurons) {
        TRACE(3);
        arrive_at_threads(kNeuronsBarrier, kNeuronsThreads);
        owes_neurons = false;
      }
      if (band.kind == kEndStage) return;
      if (my_strip(band) >= band.strips) {
        queue_.pass();
      } else if (plan_.phases[band.kind].tiles == 1) {
        serve<1, 1>(band);
      } else if (band.group.size() <= 8) {
        serve<2, 1>(band);
      } else if (band.group.size() <= 16) {
        serve<2, 2>(band);
      } else {
        serve<2, 4>(band);
      }
    }
  }

 private:
  struct RowExtras {
    float bias = 0;
    float global_scale = 1;
    ExceptionRecord exceptions{};
  };

  // In the epilogue a thread has one row of each half, for one pair in eight.
  __device__ int my_row() const { return lane_index() % 16; }
  __device__ int my_pair() const { return 2 * quarter_ + lane_index() / 16; }

  __device__ int my_strip(const Band& band) const { return uint32_t(team_ - band.first_team) % kTeams; }
  __device__ int first_row(const Band& band) const {
    return band.row + my_strip(band) * plan_.phases[band.kind].strip_rows;
  }

  template <int Tiles, int QuadPairs>
  __device__ __forceinline__ void serve(const Band& band) {
    const RingPhase& phase = plan_.phases[band.kind];
    StripSums<Codec, Tiles, QuadPairs> strip_sums(quarter_);
    for (;; queue_.pass()) {
      queue_.wait_until_full();
      TRACE_FIRST(band.kind == kGateUpStage ? 2 : 5);
      const StageSpan span = queue_.span();
      strip_sums.add(phase, span, my_strip(band), first_row(band), band.group.size());
      if (span.last) break;
    }
    RowExtras extras[2];
    if (phase.has_extras || Codec::kExceptions) {
      const uint32_t table = queue_.span().note_tables + my_strip(band) * phase.note_table_bytes;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        extras[half] = read_extras(phase, half, table, half * 8 * Tiles + my_row() % (8 * Tiles));
    }
    queue_.pass();
#pragma unroll 1
    for (int first = 0; first < (QuadPairs == 1 ? 1 : band.group.size()); first += 8) {
      const float2 dots = add_quarters(strip_sums.sums[0]);
      if (first + my_pair() < band.group.size() && my_row() < 8 * Tiles)
        store(band, table_.member(band.group.index(), first + my_pair()), dots, extras);
      __syncwarp();
      strip_sums.move_down();
    }
  }

  static __device__ __forceinline__ RowExtras read_extras(const RingPhase& phase, int half, uint32_t table, int row) {
    const auto place = [&](RowNote note) { return shared_at<uint32_t>(table + note_entry(note, row)); };
    RowExtras extras;
    if constexpr (Codec::kExceptions) extras.exceptions = shared_at<ExceptionRecord>(place(kExceptionsNote));
    if (!phase.has_extras) return extras;
    const Matrix& matrix = phase.halves[half];
    if (matrix.bias.data != nullptr) extras.bias = load_real(&shared_at<uint8_t>(place(kBiasNote)), matrix.bias_dtype);
    if (matrix.global_scales.data != nullptr) extras.global_scale = shared_at<float>(place(kGlobalScaleNote));
    return extras;
  }

  // The sums lie in shared memory as [quarter][pair][row], with the rows shuffled to spread the writes over the banks.
  template <int Tiles>
  __device__ __forceinline__ float2 add_quarters(const float (&sums)[Tiles][4]) const {
    const auto at = [&](int quarter, int pair, int row) -> float2& {
      return shared_at<float2>(kTeamSumsOffset + team_ * kTeamSumsBytes + quarter * 1024 + pair * 128 +
                               (row ^ pair / 2 * 4) * 8);
    };
    sync_threads(1 + team_, kTeamWarps * kWarpSize);
#pragma unroll
    for (int i = 0; i < 2 * Tiles; ++i)
      at(quarter_, lane_index() % 4 * 2 + i % 2, i / 2 * 8 + lane_index() / 4) = {sums[i / 2][i % 2],
                                                                                  sums[i / 2][2 + i % 2]};
    sync_threads(1 + team_, kTeamWarps * kWarpSize);
    float2 dots = at(0, my_pair(), my_row());
#pragma unroll
    for (int quarter = 1; quarter < kTeamWarps; ++quarter) {
      const float2 part = at(quarter, my_pair(), my_row());
      dots = {dots.x + part.x, dots.y + part.y};
    }
    constexpr float kShrink = QuarterShape<Codec>::kShrink;
    return kShrink == 1 ? dots : float2{__fmul_rn(dots.x, kShrink), __fmul_rn(dots.y, kShrink)};
  }

  __device__ __forceinline__ void store(const Band& band, int pair, float2 dots, const RowExtras (&extras)[2]) const {
    const RingPhase& phase = plan_.phases[band.kind];
    float values[2] = {dots.x, dots.y};
    // Exceptions that fit their records were added along the way.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!Codec::kExceptions || extras[half].exceptions.listed() == 0) continue;
      values[half] = phase.halves[half].exceptions.added_to(values[half], extras[half].exceptions,
                                                            inputs_of(step_, plan_, band.kind, pair));
    }
    if (phase.has_extras) {
      const float weight = band.kind == kGateUpStage && step_.experts.weight_on_input ? pair_weight(pair) : 1.0F;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        values[half] = fmaf(__fmul_rn(values[half], extras[half].global_scale), weight, extras[half].bias);
    }
    const int rows = min(phase.strip_rows, phase.halves[0].rows - first_row(band));
    const int high_row = my_row() + phase.box_rows() / 2;
    if (band.kind == kGateUpStage) {
      const Activation& activation = step_.experts.activation;
      uint16_t* neurons = step_.neurons.row<uint16_t>(uint32_t(pair)) + first_row(band);
      if (my_row() < rows)
        neurons[my_row()] = float_to_bf16(activation(values[0], phase.gated ? values[1] : values[0]));
      if (!phase.gated && high_row < rows) neurons[high_row] = float_to_bf16(activation(0.0F, values[1]));
      return;
    }
    const float weight = step_.experts.weight_on_input ? 1.0F : pair_weight(pair);
    const auto store_both = [&](float* outputs) {
      if (my_row() < rows) outputs[my_row()] = weight * values[0];
      if (high_row < rows) outputs[high_row] = weight * values[1];
    };
    if (phase.owned) {
      store_both(
          &shared_at<float>(plan_.own_outputs() + 4 * ((pair - blockIdx.x) * plan_.own_rows() + first_row(band))));
    } else {
      store_both(step_.pair_outputs.row<float>(uint32_t(pair)) + first_row(band));
    }
  }

  __device__ float pair_weight(int pair) const {
    return shared_at<float>(kTableOffset + plan_.shared.pair_weights + 4 * pair);
  }

  const ExpertsStep& step_;
  const RingPlan& plan_;
  const RingTable& table_;
  RingQueue queue_;
  int team_;
  int quarter_;
  TRACE_STATE
};

}  // namespace wd::cuda
