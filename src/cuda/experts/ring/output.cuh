// The end of a strip: a warpgroup adds up its warps' sums in order, and stores each pair's neurons, or its weighted
// share of y. A thread has one row of each half of the strip, for one pair in eight.
#pragma once

#include "cuda/experts/ring/finish.cuh"
#include "cuda/experts/ring/loaders.cuh"

namespace wd::cuda {

// A thread's place among the warpgroups. The warps of one scheduler take different quarters, since a short row's last
// quarters are empty.
struct ConsumerSeat {
  uint32_t warp;
  // Read afresh, or the compiler would keep all that follows from it in registers for the whole kernel.
  uint32_t lane_number = fresh_lane_index();

  __device__ uint32_t lane() const { return lane_number; }
  __device__ int warpgroup() const { return warp / kWarpgroupWarps; }
  __device__ int quarter() const { return (warp + warpgroup()) % kWarpgroupWarps; }
  __device__ int turn(const Band& band) const { return band.turn_of(warp) / kWarpgroupWarps; }
  __device__ int strip(const Band& band) const { return turn(band) >> band.owner; }
  __device__ int first_member(const Band& band, int warpgroup_pairs) const {
    return (turn(band) & band.owner) * warpgroup_pairs;
  }
  __device__ int pairs(const Band& band, int warpgroup_pairs) const {
    return min(band.group.size() - first_member(band, warpgroup_pairs), warpgroup_pairs);
  }
};

template <class Codec, int Tiles>
class StripOutput {
 public:
  // Reads all that it needs of the band's last stage.
  __device__ __forceinline__ StripOutput(const ExpertsStep& step, const RingPlan& plan, const RingQueue& queue,
                                         uint32_t warp)
      : step_(step), plan_(plan), seat_{warp}, band_(queue.band()) {
    const uint32_t table = queue.span().field_tables + seat_.strip(band_) * phase_.field_table_bytes;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      extras_[half].read(phase_, half, table, half * kHalfRows + my_row() % kHalfRows);
  }

  template <int QuadPairs>
  __device__ __forceinline__ void finish(StripSums<Codec, Tiles, QuadPairs>& strip, const RingTable& table) const {
    const int pairs = seat_.pairs(band_, kWarpgroupPairs);
#pragma unroll 1
    for (int first = 0; first < (QuadPairs == 1 ? 1 : pairs); first += 8) {
      const float2 dots = gather_quarters(strip.sums[0]);
      if (first + my_pair() < pairs && my_row() < kHalfRows)
        store(table.member(band_.group, seat_.first_member(band_, kWarpgroupPairs) + first + my_pair()), dots);
      __syncwarp();
      strip.move_down();
    }
  }

 private:
  static constexpr int kBits = Codec::Element::kBits;
  static constexpr int kWarpgroupPairs = most_warpgroup_pairs(kBits, Codec::kScaleDtype);
  static constexpr int kHalfRows = 8 * Tiles;

  __device__ int my_row() const { return seat_.lane() % 16; }
  __device__ int my_pair() const { return 2 * seat_.quarter() + seat_.lane() / 16; }

  // The sums lie in shared memory as [quarter][pair][row], with the rows shuffled to spread the writes over the banks.
  __device__ __forceinline__ float2 gather_quarters(const float (&sums)[Tiles][4]) const {
    const auto at = [&](int quarter, int pair, int row) -> float2& {
      const uint32_t quarter_sums = kQuarterSumsOffset + seat_.warpgroup() * kQuarterSumsBytes;
      return shared_at<float2>(quarter_sums + quarter * 1024 + pair * 128 + (row ^ pair / 2 * 4) * 8);
    };
    sync_threads(1 + seat_.warpgroup(), kWarpgroupWarps * kWarpSize);
#pragma unroll
    for (int i = 0; i < 2 * Tiles; ++i) {
      const float2 halves{sums[i / 2][i % 2], sums[i / 2][2 + i % 2]};
      at(seat_.quarter(), seat_.lane() % 4 * 2 + i % 2, i / 2 * 8 + seat_.lane() / 4) = halves;
    }
    sync_threads(1 + seat_.warpgroup(), kWarpgroupWarps * kWarpSize);
    return add_quarters<Codec>([&](int quarter) { return at(quarter, my_pair(), my_row()); });
  }

  __device__ __forceinline__ float with_extras(int half, int pair, float dot) const {
    return extras_[half].finish(
        phase_, half, dot, [&] { return inputs_of<kBits>(step_, plan_, band_.kind == kGateUpStage, pair); },
        [&] { return band_.kind == kGateUpStage && step_.experts.weight_on_input ? pair_weight(plan_, pair) : 1.0F; });
  }

  __device__ __forceinline__ void store(int pair, float2 dots) const {
    const float low = with_extras(0, pair, dots.x);
    const float high = with_extras(1, pair, dots.y);
    const int first_row = band_.row + seat_.strip(band_) * phase_.strip_rows;
    const int rows = min(phase_.strip_rows, phase_.halves[0].rows - first_row);
    if (band_.kind == kGateUpStage) {
      uint16_t* neurons = step_.neurons.row<uint16_t>(uint32_t(pair)) + first_row;
      // A gated strip has no rows beyond its first half.
#pragma unroll 1
      for (int row = my_row(); row < rows; row += kHalfRows)
        neurons[widened_place(kBits, row)] =
            float_to_bf16(step_.experts.activation(low, phase_.gated || row >= kHalfRows ? high : low));
      return;
    }
    const float weight = step_.experts.weight_on_input ? 1.0F : pair_weight(plan_, pair);
    float* outputs = plan_.scratch.pair_outputs.row<float>(uint32_t(pair)) + first_row;
    if (my_row() < rows) outputs[my_row()] = weight * low;
    if (my_row() + kHalfRows < rows) outputs[my_row() + kHalfRows] = weight * high;
  }

  const ExpertsStep& step_;
  const RingPlan& plan_;
  const ConsumerSeat seat_;
  const Band band_;
  const RingPhase& phase_ = plan_.phases[band_.kind];
  RowExtras<Codec> extras_[2];
};

}  // namespace wd::cuda
