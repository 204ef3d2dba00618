// From logits to ids and routing weights. A warp owns a token; lane l looks after experts l, l + 32, and so on.
#include "cuda/launcher.h"
#include "cuda/ptx.cuh"
#include "moe/routing.h"

namespace wd::cuda {
namespace {

// Zeroes the keys outside the best groups. Lane g scores group g.
__device__ void keep_best_groups(const Router& router, uint32_t* keys) {
  const int size = router.experts / router.groups;
  const int lane = lane_index();
  uint32_t group_key = 0;
  __syncwarp();
  if (lane < router.groups) {
    uint32_t best = 0;
    uint32_t second = 0;
#pragma unroll 8
    for (int i = 0; i < size; ++i) {
      const uint32_t key = keys[lane * size + i];
      second = max(second, min(best, key));
      best = max(best, key);
    }
    group_key = router.group_score == WD_GROUP_MAX ? best : rank_key(value_of_key(best) + value_of_key(second));
  }
  int ahead = 0;
  for (int group = 0; group < router.groups; ++group) {
    const uint32_t other = __shfl_sync(kAllLanes, group_key, group);
    ahead += other > group_key || (other == group_key && group < lane);
  }
  const uint32_t kept = __ballot_sync(kAllLanes, ahead < router.kept_groups);
  __syncwarp();
  for (int expert = lane; expert < router.experts; expert += kWarpSize) {
    if ((kept >> (expert / size) & 1U) == 0) keys[expert] = 0;
  }
}

// Removes the best key and returns its expert, the lowest of equals.
__device__ int take_best(uint32_t* keys, int experts) {
  uint32_t best = 0;
  uint32_t best_expert = 0;
#pragma unroll 4
  for (int expert = lane_index(); expert < experts; expert += kWarpSize) {
    const uint32_t key = keys[expert];
    if (key > best) best = key, best_expert = expert;
  }
  const uint32_t overall = __reduce_max_sync(kAllLanes, best);
  const int winner = __reduce_min_sync(kAllLanes, best == overall ? best_expert : ~0U);
  if (winner % kWarpSize == lane_index()) keys[winner] = 0;
  return winner;
}

__global__ void __launch_bounds__(kWarpSize) select_experts(const __grid_constant__ SelectStep step) {
  __shared__ float logits[WD_MAX_EXPERTS];
  __shared__ uint32_t keys[WD_MAX_EXPERTS];
  wait_for_earlier_kernels();
  release_next_kernel();
  const Router& router = step.router;
  const int token = blockIdx.x;
  const int lane = lane_index();

  uint32_t largest_key = 0;
#pragma unroll 4
  for (int expert = lane; expert < router.experts; expert += kWarpSize) {
    logits[expert] = step.logits.load(token, expert);
    keys[expert] = rank_key(logits[expert]);
    largest_key = max(largest_key, keys[expert]);
  }
  const float largest = value_of_key(__reduce_max_sync(kAllLanes, largest_key));
  float total = 0;
  if (uses_softmax(router)) {
    for (int expert = lane; expert < router.experts; expert += kWarpSize) total += expf(logits[expert] - largest);
    total = warp_sum(total);
  }
  if (!ranks_logits(router)) {
#pragma unroll 4
    for (int expert = lane; expert < router.experts; expert += kWarpSize) {
      const float bias = router.selection_bias == nullptr ? 0 : router.selection_bias[expert];
      keys[expert] = rank_key(score_of(router, logits[expert], largest, total) + bias);
    }
  }
  if (router.groups > 1) keep_best_groups(router, keys);

  int chosen = 0;  // lane j holds slot j
  for (int slot = 0; slot < step.top_k; ++slot) {
    const int winner = take_best(keys, router.experts);
    if (slot == lane) chosen = winner;
  }
  __syncwarp();
  const float score = lane < step.top_k ? score_of(router, logits[chosen], largest, total) : 0.0F;
  const float chosen_total = warp_sum(score);
  if (lane >= step.top_k) return;
  step.ids.store_id(token, lane, chosen);
  step.routing_weights.store(token, lane, routing_weight(router, score, chosen_total));
}

}  // namespace

void launch_select(Launcher& launcher, const SelectStep& step) {
  launcher.launch(select_experts, {dim3(step.tokens), 1}, step);
}

}  // namespace wd::cuda
