// The experts in one launch, for sm_90 and later. One block a multiprocessor streams its share of the weights through a
// ring that fills its shared memory:
//
//   scheduler  ->  loaders  ->  four teams  ->  neurons  |  the same for down  ->  pair outputs  |  y
//
// At each bar the grid meets. With few tokens a block owns some rows of y for every pair, and the second meeting is
// only the block's. Where the blocks might not all run at once, each bar ends a launch.
#ifndef TRACE
#define TRACE(point) (void)0
#define TRACE_FIRST(point) (void)0
#define TRACE_STATE
#endif
#include "cuda/launcher.h"
#include "cuda/ring_combine.cuh"
#include "cuda/tensor_map.h"
#include "format/formats.h"

#if __CUDA_ARCH__ >= 900
#include "cuda/ring_scheduler.cuh"
#include "cuda/ring_team.cuh"
#endif

namespace wd::cuda {
namespace {

constexpr int kCombineWarps = 8;

#if __CUDA_ARCH__ >= 900
// Puts memory to work while the table is built and the first stages are described.
__device__ __forceinline__ void prefetch_head(const ExpertsStep& step, const RingPlan& plan) {
  if (plan.head_bytes == 0 || !elect_one()) return;
  const int pair = blockIdx.x & ((1 << plan.head_pairs_log2) - 1);
  const int expert = step.expert_of(plan.top_k.divide(pair), plan.top_k.remainder(pair));
  if (expert < 0) return;
  const uint8_t* matrix = plan.phases[kGateUpPhase].halves[0].weights.at(expert, 0);
  prefetch_to_l2(offset_by(matrix, blockIdx.x >> plan.head_pairs_log2, plan.head_spacing), plan.head_bytes);
}

// The last warps do this, while the first builds the table.
__device__ __forceinline__ void fetch_pair_weights(const ExpertsStep& step, const RingPlan& plan) {
#pragma unroll 1
  for (int pair = blockDim.x - 1 - threadIdx.x; pair < step.pairs(); pair += blockDim.x) {
    shared_at<float>(kTableOffset + plan.shared.pair_weights + 4 * pair) =
        step.weight_of(plan.top_k.divide(pair), plan.top_k.remainder(pair));
  }
}

__device__ __forceinline__ void combine_own_rows(const ExpertsStep& step, const RingPlan& plan,
                                                 const RingTable& table) {
  const int first = blockIdx.x * plan.own_rows();
  const int rows = min(plan.own_rows(), step.experts.hidden - first);
#pragma unroll 1
  for (int token = warp_index(); token < step.tokens; token += kRingWarps) {
#pragma unroll 1
    for (int row = lane_index(); row < rows; row += kWarpSize) {
      combine<1>(
          step, token, first + row, [&](int slot) { return table.pair_experts()[token * step.top_k + slot] >= 0; },
          [&](int pair) { return &shared_at<float>(plan.own_outputs() + 4 * (pair * plan.own_rows() + row)); });
    }
  }
}

template <class Codec>
__device__ __forceinline__ void run_ring(const ExpertsStep& step, const RingPlan& plan, const WeightMaps& maps) {
  constexpr int kBits = Codec::Element::kBits;
  constexpr int kScheduler = kTeams * kTeamWarps;
  const int warp = warp_index();
  TRACE(0);
  const RingTable table(ring_memory + kTableOffset, step, plan);
  if (warp >= kRingWarps - 16) RingQueue::init(kRingWarps - 1 - warp);
  if (warp == 2 && lane_index() < 3) prefetch_map(&maps.maps[lane_index()]);
  if (plan.launch != RingLaunch::kDown) {
    wait_for_earlier_kernels();
    release_next_kernel();
    if (warp == 3) prefetch_head(step, plan);
  }
  table.clear();
  fetch_pair_weights(step, plan);
  table.build([](int) {});
  TRACE(1);

  if (warp < kScheduler) {
    Team<Codec>(step, plan, table, warp).run();
  } else if (warp == kScheduler) {
    schedule_stages<kBits>(plan, table);
  } else if (warp == kScheduler + 2) {
    load_notes<Codec>(plan);
  } else {
    fence_shared_for_engine();  // the barriers are new, and the table's scratch lay in the ring
    if (warp == kScheduler + 1) {
      load_weights<kBits>(plan, maps);
    } else {
      load_inputs<kBits>(step, plan, table);
    }
  }
  TRACE(6);

  if (plan.launch != RingLaunch::kGateUp && plan.phases[kDownPhase].owned) {
    __syncthreads();
    combine_own_rows(step, plan, table);
  } else if (plan.launch == RingLaunch::kWhole) {
    __syncthreads();
    if (warp == 0) meet_other_blocks();
    __syncthreads();
    combine_workspace(step, [&](int token, int slot) { return table.pair_experts()[token * step.top_k + slot] >= 0; });
  }
  TRACE(7);
}
#endif

template <class Codec>
__global__ void __launch_bounds__(kRingWarps* kWarpSize, 1)
    ring_experts(const __grid_constant__ ExpertsStep step, const __grid_constant__ RingPlan plan,
                 const __grid_constant__ WeightMaps maps) {
#if __CUDA_ARCH__ >= 900
  run_ring<Codec>(step, plan, maps);
#endif
}

__global__ void __launch_bounds__(kCombineWarps* kWarpSize) ring_combine(const __grid_constant__ ExpertsStep step) {
  wait_for_earlier_kernels();
  release_next_kernel();
  combine_workspace(step, [&](int token, int slot) { return step.expert_of(token, slot) >= 0; });
}

}  // namespace

bool has_ring_kernel(const Launcher& launcher) { return launcher.has_sm90_code(ring_combine); }

void launch_ring(Launcher& launcher, const ExpertsStep& step, RingPlan plan) {
  const WeightMaps maps = map_weights(step.experts, plan);
  if (!launcher.may_cooperate()) plan.launch = RingLaunch::kGateUp;
  const bool whole = plan.launch == RingLaunch::kWhole;
  const Grid grid{
      .blocks = dim3(plan.blocks.divisor),
      .warps = kRingWarps,
      .shared_bytes = kTableOffset + plan.shared.bytes,
      .cooperative = whole,
  };
  with_codec(step.experts.format, [&]<class Codec>(Codec) {
    launcher.launch(ring_experts<Codec>, grid, step, plan, maps);
    if (whole) return;
    plan.launch = RingLaunch::kDown;
    launcher.launch(ring_experts<Codec>, grid, step, plan, maps);
  });
  if (whole || plan.phases[kDownPhase].owned) return;
  const int blocks = ceil_div(step.tokens * step.experts.hidden / 4, kCombineWarps * kWarpSize);
  launcher.launch(ring_combine, {dim3(blocks), kCombineWarps}, step);
}

}  // namespace wd::cuda
