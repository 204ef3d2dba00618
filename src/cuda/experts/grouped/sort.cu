// Sorts the pairs into groups by expert. Only their numbers move: the inputs are gathered as they are multiplied.
//
// A block places 1,024 pairs, and counts all of them for itself, so that none waits for another. The order within a
// group varies from run to run, which changes no bit. The remaining blocks put x in the order of the widened weights.
#include "cuda/experts/grouped/launch.h"
#include "cuda/ptx/portable.cuh"
#include "format/formats.h"
#include "format/widen.h"

namespace wd::cuda {
namespace {

constexpr int kThreads = WD_MAX_EXPERTS;
constexpr int kFewOrderingBlocks = 64;  // a small x is spread over these, and the next kernel starts beside them

struct Sort {
  GroupedScratch scratch;
  FastDivisor top_k;
  FastDivisor row_steps;  // of x
  int bits;
  int group_pairs;
  int launches;
  int sorting_blocks;

  __device__ uint8_t* record(int group) const {
    return scratch.groups + int64_t{group} * group_record_bytes(group_pairs);
  }
};

// An expert's groups are about equal, and all but the last fill whole multiplications.
struct ExpertGroups {
  int first;
  int size;
};

// A thread has a step of a row. Neighbouring warps are in different blocks.
template <int Bits>
__device__ __forceinline__ void order_x(const ExpertsStep& step, const Sort& sort) {
  const uint32_t blocks = gridDim.x - sort.sorting_blocks;
  const uint32_t start =
      (threadIdx.x / kWarpSize * blocks + blockIdx.x - sort.sorting_blocks) * kWarpSize + lane_index();
  const uint32_t steps = step.tokens * sort.row_steps.divisor;
#pragma unroll 1
  for (uint32_t index = start; index < steps; index += blocks * kThreads) {
    const int token = sort.row_steps.divide(index);
    const int first = sort.row_steps.remainder(index) * kGroupedStepColumns;
    uint32_t pairs[kGroupedStepColumns / 2];
#pragma unroll
    for (int i = 0; i < kGroupedStepColumns; i += 8) {
      const uint4 v = load_vector_or_zeros(step.x.row<uint16_t>(token) + first + i, first + i < step.experts.hidden);
      pairs[i / 2] = v.x, pairs[i / 2 + 1] = v.y, pairs[i / 2 + 2] = v.z, pairs[i / 2 + 3] = v.w;
    }
    const auto two = [&](int place) {
      const int low = column_at_place(Bits, place);
      const int high = column_at_place(Bits, place + 1);
      return permute_bytes(pairs[low / 2], pairs[high / 2], 0x5410 + low % 2 * 0x22 + high % 2 * 0x2200);
    };
    auto* to = reinterpret_cast<uint4*>(sort.scratch.ordered_x.row<uint16_t>(token) + first);
#pragma unroll
    for (int i = 0; i < kGroupedStepColumns; i += 8) to[i / 8] = {two(i), two(i + 2), two(i + 4), two(i + 6)};
  }
}

__device__ __forceinline__ void order_x(const ExpertsStep& step, const Sort& sort) {
  if (sort.bits == 4) return order_x<4>(step, sort);
  if (sort.bits == 8) return order_x<8>(step, sort);
  sort.bits == 12 ? order_x<12>(step, sort) : order_x<16>(step, sort);
}

// As ExpertsStep::expert_of() for pairs a block apart, with all of their loads in flight at once.
template <class Id, int Count>
__device__ __forceinline__ void find_experts(int (&experts)[Count], const ExpertsStep& step, const Sort& sort,
                                             int first) {
  Id ids[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const int pair = first + i * kThreads;
    ids[i] = pair < step.pairs() ? 0 : -1;
    if (pair < step.pairs() && step.ids.data != nullptr)
      ids[i] = step.ids.row<Id>(sort.top_k.divide(pair))[sort.top_k.remainder(pair)];
  }
  if (step.experts.expert_map != nullptr && step.ids.data != nullptr) {
#pragma unroll
    for (Id& id : ids) id = id >= 0 && id < step.experts.expert_map_size ? step.experts.expert_map[id] : -1;
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) experts[i] = ids[i] >= 0 && ids[i] < step.experts.count ? int(ids[i]) : -1;
}

// The sum over the threads before this one. `total` is over all.
__device__ __forceinline__ int block_sum_before(int value, int& total) {
  __shared__ int warp_totals[kThreads / kWarpSize];
  const int through = warp_running_sum(value);
  if (lane_index() == kWarpSize - 1) warp_totals[threadIdx.x / kWarpSize] = through;
  __syncthreads();
  const int warps_through = warp_running_sum(warp_totals[lane_index()]);
  total = __shfl_sync(kAllLanes, warps_through, kWarpSize - 1);
  return __shfl_sync(kAllLanes, warps_through - warp_totals[lane_index()], threadIdx.x / kWarpSize) + through - value;
}

__device__ __forceinline__ void write_headers(const Sort& sort, ExpertGroups mine, int groups, int pairs,
                                              int all_groups) {
  const auto header = [&](int group) -> GroupHeader& { return *reinterpret_cast<GroupHeader*>(sort.record(group)); };
  for (int i = 0; i < groups; ++i)
    header(mine.first + i) = {int(threadIdx.x), min(mine.size, pairs - i * mine.size), groups, 0};
  if (threadIdx.x == 0) header(all_groups) = {}, *sort.scratch.counts = {all_groups, 0};
  for (int i = threadIdx.x; i < sort.launches; i += kThreads) sort.scratch.claimed_tasks[i] = 0;
  if (threadIdx.x < kMostStripes) sort.scratch.stripe_counts[threadIdx.x] = 0;
}

template <int InFlight>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_sort(const __grid_constant__ ExpertsStep step, const __grid_constant__ Sort sort) {
  // Each expert's pairs before the block's own, among them, and after them.
  __shared__ int counts[3][WD_MAX_EXPERTS];
  __shared__ ExpertGroups groups_of[WD_MAX_EXPERTS];
  for (auto& part : counts) part[threadIdx.x] = 0;
  __syncthreads();
  wait_for_earlier_kernels();
  release_next_kernel();
  if (blockIdx.x >= sort.sorting_blocks) return order_x(step, sort);

  const int pair = blockIdx.x * kThreads + threadIdx.x;
  const float weight = pair < step.pairs() ? step.input_weight(sort.top_k.divide(pair), sort.top_k.remainder(pair)) : 0;
  int expert = -1;
  int rank = 0;
#pragma unroll 1
  for (int first = 0; first < sort.sorting_blocks; first += InFlight) {
    int experts[InFlight];
    if (step.ids.dtype == WD_I64) {
      find_experts<int64_t>(experts, step, sort, first * kThreads + threadIdx.x);
    } else {
      find_experts<int32_t>(experts, step, sort, first * kThreads + threadIdx.x);
    }
#pragma unroll
    for (int i = 0; i < InFlight; ++i) {
      if (experts[i] < 0) continue;
      if (first + i == blockIdx.x) {
        expert = experts[i];
        rank = atomicAdd(&counts[1][expert], 1);
      } else {
        atomicAdd(&counts[first + i < blockIdx.x ? 0 : 2][experts[i]], 1);
      }
    }
  }
  __syncthreads();

  const int pairs = counts[0][threadIdx.x] + counts[1][threadIdx.x] + counts[2][threadIdx.x];
  const int groups = ceil_div<uint32_t>(pairs, sort.group_pairs);
  int all_groups = 0;
  const ExpertGroups mine{block_sum_before(groups, all_groups),
                          int(round_up(ceil_div<uint32_t>(pairs, max(groups, 1)), uint32_t{kGroupWidthStep}))};
  groups_of[threadIdx.x] = mine;
  if (blockIdx.x == 0) write_headers(sort, mine, groups, pairs, all_groups);
  __syncthreads();

  if (expert < 0) return;
  const ExpertGroups its = groups_of[expert];
  const uint32_t place = counts[0][expert] + rank;
  auto* members = reinterpret_cast<GroupMember*>(sort.record(its.first + place / its.size) + sizeof(GroupHeader));
  members[place % its.size] = {pair, weight};
}

}  // namespace

void launch_sort(Launcher& launcher, const GroupedStep& experts, bool orders_x) {
  const auto& [step, plan, scratch] = experts;
  const Sort sort{.scratch = scratch,
                  .top_k = plan.top_k,
                  .row_steps = FastDivisor::of(ceil_div(step.experts.hidden, kGroupedStepColumns)),
                  .bits = format_info(step.experts.format).bits,
                  .group_pairs = plan.group_pairs,
                  .launches = most_grouped_launches(step.experts),
                  .sorting_blocks = ceil_div(step.pairs(), kThreads)};
  const int warps = orders_x ? ceil_div(step.tokens * sort.row_steps.divisor, kWarpSize) : 0;
  const int wanted = std::max(ceil_div(warps, kThreads / kWarpSize), std::min(ceil_div(warps, 4), kFewOrderingBlocks));
  Grid grid{dim3(sort.sorting_blocks + std::min(wanted, 4 * launcher.gpu().multiprocessors)), kThreads / kWarpSize};
  grid.takes_all_shared_memory = true;
  launcher.launch(sort.sorting_blocks <= 2 ? grouped_sort<2> : grouped_sort<8>, grid, step, sort);
}

}  // namespace wd::cuda
