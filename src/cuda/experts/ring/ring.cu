// The experts in one launch, for sm_90 and later. One block a multiprocessor streams its share of the weights through a
// ring that fills its shared memory:
//
//   scheduler  ->  loaders  ->  four warpgroups  ->  neurons  |  the same for down  ->  pair outputs  |  y
//
// At each bar a block needs the others' results. Where they might not all run at once, each bar ends a launch.
#include "cuda/experts/launch.h"
#include "cuda/experts/ring/codec.h"
#include "cuda/experts/ring/combine.cuh"
#include "cuda/experts/ring/inputs.cuh"
#include "cuda/experts/ring/weight_maps.h"
#include "ops/moe/block.h"

#ifdef WD_HAS_RING
#include "cuda/experts/ring/consumer.cuh"
#include "cuda/experts/ring/scheduler.cuh"
#endif

namespace wd::cuda {
namespace {

constexpr int kCombineWarps = 8;

#ifdef WD_HAS_RING
constexpr int kPrefetchPauseNanoseconds = 500;

// Every thread starts with 96 registers. With no more, a warpgroup multiplies a large group's pairs one eight at a
// time.
constexpr int kConsumerRegisters = 104;
constexpr int kProducerRegisters = 64;

// The warpgroups do this while the first stage is on its way.
__device__ __forceinline__ void fetch_pair_weights(const ExpertsStep& step, const RingPlan& plan) {
  constexpr int kThreads = kConsumerWarps * kWarpSize;
#pragma unroll 1
  for (int pair = threadIdx.x; pair < step.pairs(); pair += kThreads) {
    pair_weight(plan, pair) = step.weight_of(plan.top_k.divide(pair), plan.top_k.remainder(pair));
  }
  __syncwarp();
  sync_threads(kPairWeightsBarrier, kThreads);
}

template <class Codec>
__device__ __forceinline__ void feed_ring(const ExpertsStep& step, const RingPlan& plan, const WeightMaps& maps,
                                          const RingTable& table, L2Prefetcher& l2_prefetch, int warp) {
  constexpr int kBits = Codec::Element::kBits;
  if (warp == 0) return schedule_stages<kBits>(plan, table);
  if (warp == 2) return load_metadata<Codec>(plan);
  fence_async_proxy_shared();  // the barriers are new, and the table's scratch lay in the ring
  if (warp == 1) return load_weights<kBits>(plan, maps);
  // The first stage takes this long to describe.
  __nanosleep(kPrefetchPauseNanoseconds);
  l2_prefetch.ask();
  load_inputs<kBits>(step, plan, table);
}

template <class Codec>
__device__ __forceinline__ void run_ring(const ExpertsStep& step, const RingPlan& plan, const WeightMaps& maps) {
  constexpr int kBits = Codec::Element::kBits;
  constexpr int kScheduler = kConsumerWarps;
  const int warp = warp_index();
  const RingTable table(ring_memory + kTableOffset, step, plan);
  if (warp >= kRingWarps - 16) RingQueue::init(kRingWarps - 1 - warp);
  if (warp == 2 && lane_index() < 3) prefetch_map(&maps.maps[lane_index()]);
  if (plan.launch != RingLaunch::kDown) {
    wait_for_earlier_kernels();
    release_next_kernel();
  }
  table.clear();
  L2Prefetcher l2_prefetch(step, plan.phases[kGateUpPhase].halves[0], plan.l2_prefetch);
  const bool prepares = plan.launch == RingLaunch::kWhole && blockIdx.x < plan.preparing_blocks;
  // These warps have no ids to wait for.
  if (kBits != 4 && prepares && warp == kScheduler) GridBarrier(plan).announce_prepared();
  if (kBits == 4 && prepares && warp >= kScheduler && warp < kScheduler + kReorderingWarps) {
    constexpr int kThreads = kReorderingWarps * kWarpSize;
    reorder_x(step, plan, blockIdx.x * kThreads + threadIdx.x - kScheduler * kWarpSize,
              plan.preparing_blocks * kThreads);
  }
  table.build(l2_prefetch, [](int) {});

  if (warp < kScheduler) {
    if (kBits == 4 && prepares && warp == kScheduler - 1) GridBarrier(plan).announce_prepared();
    fetch_pair_weights(step, plan);
    grow_registers<kConsumerRegisters>();
    Consumer<Codec>(step, plan, table, warp).run();
  } else {
    shrink_registers<kProducerRegisters>();
    feed_ring<Codec>(step, plan, maps, table, l2_prefetch, warp - kScheduler);
  }

  if (plan.launch == RingLaunch::kWhole) {
    __syncthreads();
    if (warp_index() == 0) GridBarrier(plan).sync_last();
    __syncthreads();
    combine_workspace(step, plan.scratch.pair_outputs,
                      [&](int token, int slot) { return table.pair_experts()[token * step.top_k + slot] >= 0; });
  }
}
#endif

template <class Codec>
__global__ void __launch_bounds__(kRingWarps* kWarpSize, 1)
    ring_experts(const __grid_constant__ ExpertsStep step, const __grid_constant__ RingPlan plan,
                 const __grid_constant__ WeightMaps maps) {
#ifdef WD_HAS_RING
  run_ring<Codec>(step, plan, maps);
#endif
}

__global__ void __launch_bounds__(kReorderingWarps* kWarpSize)
    ring_reorder(const __grid_constant__ ExpertsStep step, const __grid_constant__ RingPlan plan) {
  wait_for_earlier_kernels();
  release_next_kernel();
  reorder_x(step, plan, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

__global__ void __launch_bounds__(kCombineWarps* kWarpSize)
    ring_combine(const __grid_constant__ ExpertsStep step, const Rows pair_outputs) {
  wait_for_earlier_kernels();
  release_next_kernel();
  combine_workspace(step, pair_outputs, [&](int token, int slot) { return step.expert_of(token, slot) >= 0; });
}

}  // namespace

void launch(Launcher& launcher, ExpertsStep step, RingPlan plan, Workspace& workspace) {
  step.neurons = take_neurons(step, workspace);
  plan.scratch = RingScratch::of(step, workspace);
  const WeightMaps maps = WeightMaps::of(step.experts, plan);
  with_ring_codec(step.experts, [&]<class Codec>(Codec) {
    Grid grid{dim3(plan.blocks.divisor), kRingWarps, kTableOffset + plan.shared.bytes};
    grid.cooperative = true;
    if (plan.launch == RingLaunch::kWhole && launcher.launch(ring_experts<Codec>, grid, step, plan, maps)) return;

    grid.cooperative = false;
    plan.launch = RingLaunch::kGateUp;
    plan.claim_strips = 0;
    if (Codec::Element::kBits == 4)
      launcher.launch(ring_reorder, {dim3(plan.preparing_blocks), kReorderingWarps}, step, plan);
    launcher.launch(ring_experts<Codec>, grid, step, plan, maps);
    plan.launch = RingLaunch::kDown;
    plan.l2_prefetch = {};
    launcher.launch(ring_experts<Codec>, grid, step, plan, maps);
    const int blocks = ceil_div(step.tokens * step.experts.hidden / 4, kCombineWarps * kWarpSize);
    launcher.launch(ring_combine, {dim3(blocks), kCombineWarps}, step, plan.scratch.pair_outputs);
  });
}

}  // namespace wd::cuda
