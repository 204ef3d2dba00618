// The experts in one launch, for sm_90 and later. One block a multiprocessor streams its share of the weights through a
// ring that fills its shared memory:
//
//   scheduler  ->  loaders  ->  four teams  ->  neurons  |  the same for down  ->  pair outputs  |  y
//
// At each bar a block needs the others' results. Where they might not all run at once, each bar ends a launch.
#include "cuda/experts/ring/codec.h"
#include "cuda/experts/ring/combine.cuh"
#include "cuda/experts/ring/inputs.cuh"
#include "cuda/runtime/launcher.h"
#include "cuda/runtime/tensor_map.h"

#if __CUDA_ARCH__ >= 900
#include "cuda/experts/ring/consumer.cuh"
#include "cuda/experts/ring/scheduler.cuh"
#endif

namespace wd::cuda {
namespace {

constexpr int kCombineWarps = 8;

#if __CUDA_ARCH__ >= 900
constexpr int kHeadPauseNanoseconds = 500;

// Every thread starts with 96 registers. With no more, a team multiplies a large group's pairs one eight at a time.
constexpr int kTeamRegisters = 104;
constexpr int kFeedingRegisters = 64;

// The teams do this while the first stage is on its way.
__device__ __forceinline__ void fetch_pair_weights(const ExpertsStep& step, const RingPlan& plan) {
  constexpr int kThreads = kMultiplyingWarps * kWarpSize;
#pragma unroll 1
  for (int pair = threadIdx.x; pair < step.pairs(); pair += kThreads) {
    pair_weight(plan, pair) = step.weight_of(plan.top_k.divide(pair), plan.top_k.remainder(pair));
  }
  __syncwarp();
  sync_threads(kPairWeightsBarrier, kThreads);
}

template <class Codec>
__device__ __forceinline__ void feed_ring(const ExpertsStep& step, const RingPlan& plan, const WeightMaps& maps,
                                          const RingTable& table, HeadPrefetcher& head, int warp) {
  constexpr int kBits = Codec::Element::kBits;
  if (warp == 0) return schedule_stages<kBits>(plan, table, step.counter);
  if (warp == 2) return load_notes<Codec>(plan);
  fence_shared_for_engine();  // the barriers are new, and the table's scratch lay in the ring
  if (warp == 1) return load_weights<kBits>(plan, maps);
  // The first stage takes this long to describe.
  __nanosleep(kHeadPauseNanoseconds);
  head.ask();
  load_inputs<kBits>(step, plan, table);
}

template <class Codec>
__device__ __forceinline__ void run_ring(const ExpertsStep& step, const RingPlan& plan, const WeightMaps& maps) {
  constexpr int kBits = Codec::Element::kBits;
  constexpr int kScheduler = kMultiplyingWarps;
  const int warp = warp_index();
  const RingTable table(ring_memory + kTableOffset, step, plan);
  if (warp >= kRingWarps - 16) RingQueue::init(kRingWarps - 1 - warp);
  if (warp == 2 && lane_index() < 3) prefetch_map(&maps.maps[lane_index()]);
  if (plan.launch != RingLaunch::kDown) {
    wait_for_earlier_kernels();
    release_next_kernel();
  }
  table.clear();
  HeadPrefetcher head(step, plan.phases[kGateUpPhase].halves[0], plan.head);
  const bool prepares = plan.launch == RingLaunch::kWhole && blockIdx.x < plan.preparing_blocks;
  if (plan.claim_strips != 0 && blockIdx.x == 0 && threadIdx.x == 0) *step.counter = 0;
  // These warps have no ids to wait for.
  if (kBits == 4 && prepares && warp >= kScheduler && warp < kScheduler + kReorderingWarps) {
    constexpr int kThreads = kReorderingWarps * kWarpSize;
    reorder_x(step, plan, blockIdx.x * kThreads + threadIdx.x - kScheduler * kWarpSize,
              plan.preparing_blocks * kThreads);
  }
  table.build(head, [](int) {});

  if (warp < kScheduler) {
    if (prepares && warp == kScheduler - 1) GridMeeting::announce_prepared();
    fetch_pair_weights(step, plan);
    grow_registers<kTeamRegisters>();
    Team<Codec>(step, plan, table, warp).run();
  } else {
    shrink_registers<kFeedingRegisters>();
    feed_ring<Codec>(step, plan, maps, table, head, warp - kScheduler);
  }

  if (plan.launch == RingLaunch::kWhole) {
    __syncthreads();
    if (warp_index() == 0) GridMeeting::meet_last();
    __syncthreads();
    combine_workspace(step, [&](int token, int slot) { return table.pair_experts()[token * step.top_k + slot] >= 0; });
  }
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

__global__ void __launch_bounds__(kReorderingWarps* kWarpSize)
    ring_reorder(const __grid_constant__ ExpertsStep step, const __grid_constant__ RingPlan plan) {
  wait_for_earlier_kernels();
  release_next_kernel();
  reorder_x(step, plan, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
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
  if (!whole) plan.claim_strips = 0;
  const Grid grid{
      .blocks = dim3(plan.blocks.divisor),
      .warps = kRingWarps,
      .shared_bytes = kTableOffset + plan.shared.bytes,
      .cooperative = whole,
  };
  if (!whole && format_info(step.experts.format).bits == 4)
    launcher.launch(ring_reorder, {dim3(plan.preparing_blocks), kReorderingWarps}, step, plan);
  with_ring_codec(step.experts, [&]<class Codec>(Codec) {
    launcher.launch(ring_experts<Codec>, grid, step, plan, maps);
    if (whole) return;
    plan.launch = RingLaunch::kDown;
    plan.head = {};
    launcher.launch(ring_experts<Codec>, grid, step, plan, maps);
  });
  if (whole) return;
  const int blocks = ceil_div(step.tokens * step.experts.hidden / 4, kCombineWarps * kWarpSize);
  launcher.launch(ring_combine, {dim3(blocks), kCombineWarps}, step);
}

}  // namespace wd::cuda
