// Which of a projection's strips a block takes. Strips are ordered by band, then by group, and cut into runs of equal
// cost. A strip costs more for every eight pairs, so the blocks that have a popular expert get fewer strips.
#pragma once

#include "cuda/experts/ring/queue.cuh"

namespace wd::cuda {

// A whole warp works this out, with a lane for each of 32 groups at a time.
class StripShares {
 public:
  __device__ __forceinline__ StripShares(const RingPlan& plan, const RingTable& table) : plan_(plan), table_(table) {
    if (plan.strip_cost == 0) return;
    int extra = 0;
#pragma unroll 2
    for (int group = lane_index(); group < groups_; group += kWarpSize) extra += extra_cost(group);
    extra = __reduce_add_sync(kAllLanes, extra);
    total_cost_ = extra == 0 ? 0 : groups_ * plan.strip_cost + extra;
  }

  // The number of the block's first strip. One block past the last, that is the count of all.
  __device__ __forceinline__ int first_strip(const RingPhase& phase, int block) const {
    const int all = phase.strips * (total_cost_ == 0 ? groups_ : total_cost_);
    const int each = plan_.blocks.divide(all);
    const int before = block * each + min(block, all - each * plan_.blocks.divisor);
    if (total_cost_ == 0) return before;
    const int band_first = before / uint32_t(phase.band_strips * total_cost_) * phase.band_strips;
    const int width = min(phase.band_strips, phase.strips - band_first);
    return band_first * groups_ + strips_within(before - band_first * total_cost_, width);
  }

 private:
  static constexpr int kSplitCost = 2;  // of widening a strip twice
  static constexpr int kExtraBits = 4;

  __device__ int extra_cost(int group) const {
    const int size = table_.group(group).size();
    return ((size - 1) >> 3) + (size > plan_.warpgroup_pairs ? kSplitCost : 0);
  }

  // How many strips of one band a cost pays for.
  __device__ __forceinline__ int strips_within(int cost, int width) const {
    const uint32_t below = (1U << lane_index()) - 1;
#pragma unroll 1
    for (int first = 0; first < groups_; first += kWarpSize) {
      const int extra = first + lane_index() < groups_ ? extra_cost(first + lane_index()) : 0;
      int extra_below = 0;
#pragma unroll
      for (int bit = 0; bit < kExtraBits; ++bit)
        extra_below += __popc(__ballot_sync(kAllLanes, extra >> bit & 1) & below) << bit;
      const int left = cost - width * (lane_index() * plan_.strip_cost + extra_below);
      const int each = plan_.strip_cost + extra;
      const int paid = __popc(__ballot_sync(kAllLanes, left >= width * each));
      if (paid < kWarpSize) {
        const uint32_t rest = __shfl_sync(kAllLanes, left, paid);
        return (first + paid) * width + rest / uint32_t(__shfl_sync(kAllLanes, each, paid));
      }
      cost = __shfl_sync(kAllLanes, left - width * each, kWarpSize - 1);
    }
    return groups_ * width;
  }

  const RingPlan& plan_;
  const RingTable& table_;
  const int groups_ = table_.groups();
  int total_cost_ = 0;  // of one strip of every group; 0 where all cost the same
};

}  // namespace wd::cuda
