// Sorts the pairs into groups by expert. Only their numbers move: the inputs are gathered as they are multiplied.
//
// A block places 1,024 pairs, and counts all of them for itself, so that none waits for another. The order within a
// group varies from run to run, which changes no bit. The remaining blocks put x in the order of the widened weights.
#include "cuda/experts/grouped/launch.h"
#include "cuda/ptx/portable.cuh"
#include "format/formats.h"

namespace wd::cuda {
namespace {

constexpr int kThreads = WD_MAX_EXPERTS;

struct Sort {
  GroupedScratch scratch;
  FastDivisor top_k;
  FastDivisor row_octets;  // of x
  int bits;
  int group_pairs;
  int most_groups;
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

__device__ __forceinline__ void order_x(const ExpertsStep& step, const Sort& sort) {
  const int64_t stride = (gridDim.x - sort.sorting_blocks) * kThreads;
  const int64_t octets = int64_t{step.tokens} * sort.row_octets.divisor;
#pragma unroll 1
  for (int64_t octet = (blockIdx.x - sort.sorting_blocks) * kThreads + threadIdx.x; octet < octets; octet += stride) {
    const int token = sort.row_octets.divide(octet);
    const int place = sort.row_octets.remainder(octet) * 8;
    uint32_t values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = column_at_place(sort.bits, place + i);
      values[i] = column < step.experts.hidden ? load_global(step.x.row<uint16_t>(token) + column) : 0;
    }
    const auto two = [&](int i) { return values[i] | values[i + 1] << 16; };
    *reinterpret_cast<uint4*>(sort.scratch.ordered_x.row<uint16_t>(token) + place) = {two(0), two(2), two(4), two(6)};
  }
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
    header(mine.first + i) = {int(threadIdx.x), min(mine.size, pairs - i * mine.size), groups};
  for (int group = all_groups + threadIdx.x; group <= sort.most_groups; group += kThreads) header(group) = {};
  if (threadIdx.x < 2) sort.scratch.claimed_tasks[threadIdx.x] = 0;
}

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
  constexpr int kInFlight = 8;
  int expert = -1;
  int rank = 0;
#pragma unroll 1
  for (int first = 0; first < sort.sorting_blocks; first += kInFlight) {
    int experts[kInFlight];
    if (step.ids.dtype == WD_I64) {
      find_experts<int64_t>(experts, step, sort, first * kThreads + threadIdx.x);
    } else {
      find_experts<int32_t>(experts, step, sort, first * kThreads + threadIdx.x);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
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
                  .row_octets = FastDivisor::of(round_up(step.experts.hidden, kGroupedStepColumns) / 8),
                  .bits = format_info(step.experts.format).bits,
                  .group_pairs = plan.group_pairs,
                  .most_groups = plan.most_groups,
                  .sorting_blocks = ceil_div(step.pairs(), kThreads)};
  const int wanted = orders_x ? ceil_div(step.tokens * sort.row_octets.divisor, kThreads) : 0;
  Grid grid{dim3(sort.sorting_blocks + std::min(wanted, 4 * launcher.gpu().multiprocessors)), kThreads / kWarpSize};
  grid.takes_all_shared_memory = true;
  launcher.launch(grouped_sort, grid, step, sort);
}

}  // namespace wd::cuda
