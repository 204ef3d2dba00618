// y[token] is the weighted sum of its pairs' outputs, in slot order. A thread owns four outputs: two neighbours, and
// the two that lie eight further on.
#include "cuda/experts/grouped/launch.h"
#include "cuda/ptx/portable.cuh"

namespace wd::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kInFlight = 8;
constexpr int kRunColumns = 4 * kWarpSize;
constexpr int kStripedRuns = 3;  // for a warp: only two blocks fit beside the down kernel, and each is slow to start

// The grid has a row for each stripe, or one for the whole slab.
struct Combine {
  Rows pair_outputs;
  int first_column;
  int padded_columns;
  int stripe_columns;
  FastDivisor token_warps;  // in a stripe
  int stripe_tasks;
  const uint32_t* stripe_counts;
  const GroupedCounts* counts;
  Rows shared_outputs;  // optional, and laid out alike
  Rows shared_weights;
};

// Lane i holds the weight of slot i.
struct TokenRouting {
  int token;
  float lane_weight;
  uint32_t chosen;
  float shared_weight;
};

__device__ __forceinline__ float4 load_four(const Rows& rows, int row, int place) {
  return *reinterpret_cast<const float4*>(rows.row<float>(row) + place);
}

__device__ __forceinline__ void store_two(const ExpertsStep& step, int token, int column, float low, float high) {
  if (column >= step.experts.hidden) return;
  if (step.y.dtype == WD_BF16 && step.addend.data == nullptr &&
      reinterpret_cast<uintptr_t>(step.y.at(token, 0)) % 4 == 0) {
    *reinterpret_cast<uint32_t*>(step.y.at(token, column)) = float_to_bf16(low) | uint32_t{float_to_bf16(high)} << 16;
  } else {
    step.store_output(token, column, low);
    step.store_output(token, column + 1, high);
  }
}

__device__ __forceinline__ void await_stripe(const Combine& combine) {
  if (threadIdx.x == 0) {
    const uint32_t all = __ldcg(&combine.counts->groups) * combine.stripe_tasks;
    while (load_acquired(combine.stripe_counts + blockIdx.y) != all) __nanosleep(1000);
  }
  __syncthreads();
}

// The whole warp calls this, each lane for its own place.
__device__ __forceinline__ void sum_run(const ExpertsStep& step, const Combine& combine, const TokenRouting& routing,
                                        int place, bool inside) {
  const int token = routing.token;
  const uint32_t chosen = routing.chosen;
  const float4 shared =
      inside && combine.shared_outputs.data != nullptr ? load_four(combine.shared_outputs, token, place) : float4{};
  float4 sum{};
#pragma unroll 1
  for (int first = 0; first < step.top_k; first += kInFlight) {
    float4 outputs[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (inside && (chosen >> (first + i) & 1) != 0)
        outputs[i] = load_four(combine.pair_outputs, token * step.top_k + first + i, place);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float w = __shfl_sync(kAllLanes, (chosen >> lane_index() & 1) != 0 ? routing.lane_weight : 0.0F, first + i);
      sum = {fmaf(w, outputs[i].x, sum.x), fmaf(w, outputs[i].y, sum.y), fmaf(w, outputs[i].z, sum.z),
             fmaf(w, outputs[i].w, sum.w)};
    }
  }
  __syncwarp();
  if (!inside) return;
  if (combine.shared_outputs.data != nullptr) {
    const auto with = [&](float routed, float value) { return routed + __fmul_rn(routing.shared_weight, value); };
    sum = {with(sum.x, shared.x), with(sum.y, shared.y), with(sum.z, shared.z), with(sum.w, shared.w)};
  }
  const int column = combine.first_column + (place & -16) + place % 16 / 2;
  store_two(step, token, column, sum.x, sum.z);
  store_two(step, token, column + 8, sum.y, sum.w);

  // Nothing reads those lines again, and writing them back to memory would slow whatever runs next.
  if (reinterpret_cast<uintptr_t>(combine.pair_outputs.data) % 128 != 0) return;
#pragma unroll 1
  for (int i = lane_index() % 8; i < step.top_k; i += 8)
    discard_line(combine.pair_outputs.row<float>(token * step.top_k + i) + (place & -32));
}

template <bool Striped>
__global__ void __launch_bounds__(kWarps* kWarpSize, 8)
    combine_pairs(const __grid_constant__ ExpertsStep step, const __grid_constant__ Combine combine) {
  // The routing is final by now, since this kernel follows one that has read it.
  const int warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const bool has_token = combine.token_warps.divide(warp) < step.tokens;
  const int token = has_token ? combine.token_warps.divide(warp) : 0;
  const int slot = min(lane_index(), step.top_k - 1);
  const TokenRouting routing{token, step.output_weight(token, slot),
                             __ballot_sync(kAllLanes, lane_index() == slot && step.expert_of(token, slot) >= 0),
                             combine.shared_weights.data == nullptr ? 1.0F : combine.shared_weights.load(token, 0)};
  if (Striped && blockIdx.y + 1 != gridDim.y) {
    await_stripe(combine);
  } else {
    wait_for_earlier_kernels();
    release_next_kernel();
  }

  constexpr int kRuns = Striped ? kStripedRuns : 1;
#pragma unroll 1
  for (int run = 0; run < kRuns; ++run) {
    const int in_stripe = (combine.token_warps.remainder(warp) * kRuns + run) * kRunColumns + 4 * lane_index();
    const int place = blockIdx.y * combine.stripe_columns + in_stripe;
    __syncwarp();
    sum_run(step, combine, routing, place,
            has_token && in_stripe < combine.stripe_columns && place < combine.padded_columns);
  }
}

}  // namespace

void launch_combine(Launcher& launcher, const GroupedStep& routed, const GroupedStep* shared,
                    const GroupedPhase& slab) {
  ExpertsStep step = routed.step;
  const int first = slab.first_row(slab.first_tile, 0);
  const int end = std::min(slab.first_row(slab.end_tile, 0), slab.padded_rows);
  const bool striped = routed.plan.stripe_tasks != 0;
  const int columns = striped ? routed.plan.stripe_tasks * slab.task_tiles * routed.plan.loop.tile_rows() : end - first;
  Combine combine{.pair_outputs = routed.scratch.pair_outputs,
                  .first_column = first,
                  .padded_columns = end - first,
                  .stripe_columns = columns,
                  .token_warps = FastDivisor::of(ceil_div(columns, kRunColumns * (striped ? kStripedRuns : 1))),
                  .stripe_tasks = routed.plan.stripe_tasks,
                  .stripe_counts = routed.scratch.stripe_counts,
                  .counts = routed.scratch.counts,
                  .shared_outputs = {},
                  .shared_weights = {}};
  if (shared != nullptr) {
    step.addend = {};
    combine.shared_outputs = shared->scratch.pair_outputs;
    if (!shared->step.experts.weight_on_input) combine.shared_weights = shared->step.routing_weights;
  }
  const dim3 blocks(ceil_div(step.tokens * combine.token_warps.divisor, kWarps), ceil_div(end - first, columns));
  const Grid grid{.blocks = blocks, .warps = kWarps, .takes_all_shared_memory = striped};
  launcher.launch(striped ? combine_pairs<true> : combine_pairs<false>, grid, step, combine);
}

}  // namespace wd::cuda
