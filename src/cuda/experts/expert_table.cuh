// Which pairs chose each expert. Every block works this out for itself from the ids, in shared memory, so there is no
// sorting kernel. No step depends on timing, so all blocks get the same groups with the same members.
#pragma once

#include <type_traits>

#include "cuda/experts/l2_prefetch.cuh"
#include "cuda/experts/tile/plan.h"
#include "cuda/ptx/portable.cuh"
#include "ops/moe/block.h"

namespace wd::cuda {

// An expert with some of the pairs that chose it, in one register. A popular expert has several, side by side.
struct Group {
  static constexpr uint32_t kSpareBit = 1U << 17;
  uint32_t bits;

  static __device__ Group of(int first_member, int expert, int size) {
    return {uint32_t(first_member << 18 | expert << 7 | size)};
  }
  __device__ int first_member() const { return bits >> 18; }  // its place in the table's list of pairs
  __device__ int expert() const { return bits >> 7 & 1023; }
  __device__ int size() const { return bits & 127; }
};

// The plan gives `shared`, `group_log2` and `top_k`.
template <class Plan>
class ExpertTableOf {
 public:
  __device__ ExpertTableOf(uint8_t* shared, const ExpertsStep& step, const Plan& plan)
      : shared_(shared), step_(step), plan_(plan) {}

  // Reads no global memory, so it can run before the kernel waits.
  __device__ __forceinline__ void clear() const {
    if (fits_one_warp()) return;
    const int vectors = (plan_.shared.expert_groups - plan_.shared.counts) / 16;
#pragma unroll 1
    for (int i = threadIdx.x; i < vectors; i += blockDim.x) at<uint4>(plan_.shared.counts)[i] = {};
    __syncthreads();
  }

  // One thread calls counted(groups) before the last barrier. Up to three slices of the L2 prefetch are asked for.
  template <class Prefetcher, class Callback>
  __device__ __forceinline__ void build(Prefetcher& l2_prefetch, const Callback& counted) const {
    int groups = 0;
    if (!fits_one_warp()) {
      count_pairs();
      __syncthreads();
      l2_prefetch.start([&](int pair) { return pair_experts()[pair]; });
      __syncwarp();
      number_groups();
      __syncthreads();
      l2_prefetch.ask();
      groups = place_pairs();
    } else {
      l2_prefetch.start(
          [&](int pair) { return step_.expert_of(plan_.top_k.divide(pair), plan_.top_k.remainder(pair)); });
      __syncwarp();
      if (threadIdx.x < kWarpSize) groups = build_in_one_warp();
    }
    if (threadIdx.x == kWarpSize - 1) {
      if constexpr (std::is_same_v<Plan, StreamPlan>) *work_counter() = plan_.warps;
      *at<int>(SmemLayout::kGroupCount) = groups;
      *at<SmallDivisor>(SmemLayout::kGroupDivisor) = SmallDivisor(groups);
      counted(groups);
    }
    __syncthreads();
    l2_prefetch.ask();
  }

  __device__ int groups() const { return *at<int>(SmemLayout::kGroupCount); }
  __device__ SmallDivisor by_groups() const { return *at<SmallDivisor>(SmemLayout::kGroupDivisor); }
  __device__ Group group(int index) const { return at<Group>(SmemLayout::kGroups)[index]; }
  __device__ int member(Group group, int index) const { return members()[group.first_member() + index]; }
  __device__ int16_t* pair_experts() const { return at<int16_t>(plan_.shared.pair_experts); }

  // Positions in the block's queue of work. Each warp starts with its own index.
  __device__ int take_position() const {
    int position = 0;
    if (lane_index() == 0) position = increment_shared(work_counter());
    return __shfl_sync(kAllLanes, position, 0);
  }

 private:
  // A tally counts groups in its low bits and pairs above them, so that one running sum places both.
  static constexpr int kTallyBits = 16;
  static constexpr int kGroupsMask = (1 << kTallyBits) - 1;
  static_assert(kMostTablePairs <= 1 << 13);

  struct alignas(8) ExpertGroups {
    int tally_before;  // from the start of the expert's run of 32
    int pairs;
  };

  template <class T>
  __device__ T* at(int offset) const {
    return reinterpret_cast<T*>(shared_ + offset);
  }
  __device__ uint16_t* members() const { return at<uint16_t>(plan_.shared.members); }
  __device__ int* work_counter() const { return at<int>(SmemLayout::kWorkCounter); }
  __device__ bool fits_one_warp() const { return step_.pairs() <= SmemLayout::kOneWarpPairs; }
  __device__ int group_pairs() const { return 1 << plan_.group_log2; }
  __device__ uint16_t& count(int pair, int expert) const {
    return at<uint16_t>(plan_.shared.counts)[pair / kWarpSize * step_.experts.count + expert];
  }

  __device__ __forceinline__ int fetch_expert(int pair) const {
    if (pair >= step_.pairs()) return -1;
    return pair_experts()[pair] = step_.expert_of(plan_.top_k.divide(pair), plan_.top_k.remainder(pair));
  }

  // `rank` counts the earlier pairs that chose the same expert, of `total`.
  __device__ __forceinline__ void place(int pair, int expert, int group, int member, int rank, int total) const {
    members()[member] = pair;
    if ((rank & (group_pairs() - 1)) == 0)
      at<Group>(SmemLayout::kGroups)[group] = Group::of(member, expert, min(total - rank, group_pairs()));
  }

  // Every group gets room for the most pairs, which spares a running sum.
  __device__ __forceinline__ int build_in_one_warp() const {
    const int pair = threadIdx.x;
    const int expert = fetch_expert(pair);
    const uint32_t up_to_me = (2U << pair) - 1;
    const uint32_t peers = __match_any_sync(kAllLanes, expert);
    const int rank = __popc(peers & up_to_me) - 1;
    const int index = rank & (group_pairs() - 1);
    const uint32_t leaders = __ballot_sync(kAllLanes, expert >= 0 && index == 0);
    if (expert >= 0) {
      const int group = __popc(leaders << __clz(leaders & peers & up_to_me)) - 1;
      place(pair, expert, group, (group << plan_.group_log2) + index, rank, __popc(peers));
    }
    return __popc(leaders);
  }

  // For each 32 pairs, how many chose each expert.
  __device__ __forceinline__ void count_pairs() const {
#pragma unroll 1
    for (int pair = threadIdx.x; pair < round_up(step_.pairs(), kWarpSize); pair += blockDim.x) {
      const int expert = fetch_expert(pair);
      const uint32_t peers = __match_any_sync(kAllLanes, expert);
      const int rank = __popc(peers & ((1U << lane_index()) - 1));
      if (expert < 0) continue;
      at<uint16_t>(plan_.shared.pair_ranks)[pair] = rank;
      if (rank == 0) count(pair, expert) = __popc(peers);
    }
  }

  // Turns those counts into running totals, and tallies the groups within each run of 32 experts.
  __device__ __forceinline__ void number_groups() const {
    const int experts = step_.experts.count;
#pragma unroll 1
    for (int expert = threadIdx.x; expert < round_up(experts, kWarpSize); expert += blockDim.x) {
      int total = 0;
#pragma unroll 1
      for (int pair = 0; expert < experts && pair < step_.pairs(); pair += kWarpSize) {
        const int here = count(pair, expert);
        count(pair, expert) = total;
        total += here;
      }
      const int tally = ((total + group_pairs() - 1) >> plan_.group_log2) + (total << kTallyBits);
      const int through = warp_running_sum(tally);
      if (total != 0) at<ExpertGroups>(plan_.shared.expert_groups)[expert] = {through - tally, total};
      if (lane_index() == kWarpSize - 1) at<int>(plan_.shared.run_totals)[expert / kWarpSize] = through;
    }
  }

  // Returns the number of groups in each warp's last lane.
  __device__ __forceinline__ int place_pairs() const {
    const bool has_run = lane_index() * kWarpSize < step_.experts.count;
    const int run_total = has_run ? at<int>(plan_.shared.run_totals)[lane_index()] : 0;
    const int through = warp_running_sum(run_total);
#pragma unroll 1
    for (int pair = threadIdx.x; pair < round_up(step_.pairs(), kWarpSize); pair += blockDim.x) {
      const int expert = pair < step_.pairs() ? pair_experts()[pair] : -1;
      const int run_first = __shfl_sync(kAllLanes, through - run_total, max(expert, 0) / kWarpSize);
      if (expert < 0) continue;
      const ExpertGroups groups = at<ExpertGroups>(plan_.shared.expert_groups)[expert];
      const int rank = count(pair, expert) + at<uint16_t>(plan_.shared.pair_ranks)[pair];
      const int before = run_first + groups.tally_before;
      place(pair, expert, (before & kGroupsMask) + (rank >> plan_.group_log2), (before >> kTallyBits) + rank, rank,
            groups.pairs);
    }
    return through & kGroupsMask;
  }

  uint8_t* shared_;
  const ExpertsStep& step_;
  const Plan& plan_;
};

using ExpertTable = ExpertTableOf<StreamPlan>;

}  // namespace wd::cuda
