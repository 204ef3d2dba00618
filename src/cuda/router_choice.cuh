// From a token's logits to its ids and routing weights, with a thread for each expert. An expert's slot is the number
// of experts that beat it, so the time does not grow with k.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "base/fast_divisor.h"
#include "cuda/ptx.cuh"
#include "moe/routing.h"

namespace wd::cuda {

// A SelectStep, with what the host can work out for the kernel.
struct Choice : SelectStep {
  FastDivisor group_size;
  bool by_logit;
  bool divides;

  static Choice of(const SelectStep& step) {
    const Router& router = step.router;
    return {step, FastDivisor::of(router.experts / router.groups), ranks_logits(router), divides_by_chosen(router)};
  }

  // Whether the weights are a softmax over the best logits alone: the sum over all experts then cancels.
  [[nodiscard]] bool plain() const { return uses_softmax(router) && by_logit && divides && router.groups == 1; }
};

// `other + ~own` carries exactly when `other` is larger. That takes half as many instructions as a comparison.
__device__ __forceinline__ void count_if_larger(int& count, uint32_t other, uint32_t own) {
  asm("{ .reg .u32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, 0; }" : "+r"(count) : "r"(other), "r"(~own));
}
__device__ __forceinline__ void count_if_larger(int& count, uint64_t other, uint64_t own) {
  asm("{ .reg .u64 sum; add.cc.u64 sum, %1, %2; addc.u32 %0, %0, 0; }" : "+r"(count) : "l"(other), "l"(~own));
}

// How many of the list are larger than `own`. Zeros fill the list to a multiple of Batch.
template <int Batch, class T>
__device__ __forceinline__ int rank_among(const T* list, int size, T own) {
  int counts[2] = {};
#pragma unroll 1
  do {
#pragma unroll
    for (int i = 0; i < Batch; ++i) count_if_larger(counts[i / 2 % 2], list[i], own);
    list += Batch;
  } while ((size -= Batch) > 0);
  return counts[0] + counts[1];
}

// Orders by key, and equal keys by lowest index.
__device__ __forceinline__ uint64_t entry_of(uint32_t key, uint32_t index) { return uint64_t{key} << 32 | ~index; }

__device__ __forceinline__ uint16_t narrowed(float value, wd_dtype dtype) {
  return dtype == WD_BF16 ? __bfloat16_as_ushort(__float2bfloat16(value)) : __half_as_ushort(__float2half(value));
}

// round_to(), by the conversion instructions.
__device__ __forceinline__ float rounded(float value, wd_dtype dtype) {
  if (dtype == WD_F32) return value;
  return dtype == WD_BF16 ? bf16_to_float(narrowed(value, dtype)) : f16_to_float(narrowed(value, dtype));
}

struct alignas(16) ChoiceBoard {
  uint32_t lane_best[kWarpSize];  // the best key among experts l, l + 32, and so on
  float chosen_scores[WD_MAX_TOP_K];
  uint64_t groups[kMaxGroups];
  uint64_t finalists[WD_MAX_EXPERTS];
  uint32_t keys[WD_MAX_EXPERTS];
  uint32_t warp_best[kWarpSize];
  float warp_totals[kWarpSize];
  int finalist_count;
};

// Every one of `threads` threads, E rounded up to whole warps, makes one and calls choose().
template <bool Plain>
class Chooser {
 public:
  // Touches no global memory, so it can run before the logits exist.
  __device__ __forceinline__ Chooser(const Choice& choice, ChoiceBoard& board, unsigned expert, unsigned threads)
      : choice_(choice), router_(choice.router), board_(board), expert_(expert), threads_(threads) {
    if (expert < kWarpSize) board.lane_best[expert] = 0, board.chosen_scores[expert] = 0, board.groups[expert] = 0;
    if (expert == 0) board.finalist_count = 0;
    board.finalists[expert] = 0;
    sync();
  }

  // A thread past the last expert passes the values of any real one.
  __device__ __forceinline__ void choose(int token, float logit, float selection_bias) const {
    uint32_t key = exists() ? rank_key(logit) : 0;
    float score = 0;
    if constexpr (!Plain) {
      score = score_among_all(logit, key);
      if (!choice_.by_logit && exists()) key = rank_key(score + selection_bias);
      if (router_.groups > 1 && !in_kept_group(key)) key = 0;
    }
    const Heat heat = run_heat(key, Plain && isnan(logit));
    if constexpr (Plain) {
      const float largest = value_of_key(__reduce_max_sync(kAllLanes, heat.lane_best));
      score = __expf(logit - (heat.spoilt ? NAN : largest));
    }
    int slot = WD_MAX_TOP_K;
    if (heat.passed) {
      slot = rank_among<16>(board_.finalists, heat.finalists, entry_of(key, expert_));
      if (slot < choice_.top_k) board_.chosen_scores[slot] = score;
    }
    sync();
    if (slot < choice_.top_k) store(token, slot, score);
  }

 private:
  static constexpr int kBarrier = 1;

  struct Heat {
    bool passed;
    bool spoilt;  // in any thread
    int finalists;
    uint32_t lane_best;
  };

  [[nodiscard]] __device__ __forceinline__ bool exists() const { return static_cast<int>(expert_) < router_.experts; }
  [[nodiscard]] __device__ __forceinline__ int lane() const { return expert_ % kWarpSize; }
  [[nodiscard]] __device__ __forceinline__ int warp() const { return expert_ / kWarpSize; }
  [[nodiscard]] __device__ __forceinline__ int warps() const { return threads_ / kWarpSize; }

  __device__ __forceinline__ void sync() const {
    asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "r"(threads_) : "memory");
  }
  [[nodiscard]] __device__ __forceinline__ bool sync_and_any(bool value) const {
    uint32_t any;
    asm volatile(
        "{ .reg .pred own, any; setp.ne.u32 own, %1, 0; bar.red.or.pred any, %2, %3, own; selp.u32 %0, 1, 0, any; }"
        : "=r"(any)
        : "r"(static_cast<int>(value)), "n"(kBarrier), "r"(threads_)
        : "memory");
    return any != 0;
  }

  [[nodiscard]] __device__ __forceinline__ float score_among_all(float logit, uint32_t key) const {
    if (router_.scoring == WD_SCORE_SIGMOID) return sigmoid(logit);
    float largest = 0;
    float total = 1;
    if (uses_softmax(router_)) {
      const uint32_t best = __reduce_max_sync(kAllLanes, key);
      if (lane() == 0) board_.warp_best[warp()] = best;
      sync();
      largest = value_of_key(__reduce_max_sync(kAllLanes, lane() < warps() ? board_.warp_best[lane()] : 0));
      total = warp_sum(exists() ? expf(logit - largest) : 0);
      if (lane() == 0) board_.warp_totals[warp()] = total;
      sync();
      total = warp_sum(lane() < warps() ? board_.warp_totals[lane()] : 0);
    }
    return score_of(router_, logit, largest, total);
  }

  // Each lane brings the best two of its share of the group's keys.
  __device__ __forceinline__ void score_group(int group, uint32_t best, uint32_t second) const {
    const uint32_t top = __reduce_max_sync(kAllLanes, best);
    const uint32_t below = __reduce_max_sync(kAllLanes, best == top ? second : best);
    const uint32_t holders = __ballot_sync(kAllLanes, best == top);
    const uint32_t runner_up = (holders & (holders - 1)) != 0 ? top : below;
    const uint32_t sum = rank_key(value_of_key(top) + value_of_key(runner_up));
    if (lane() == 0) board_.groups[group] = entry_of(router_.group_score == WD_GROUP_MAX ? top : sum, group);
  }

  [[nodiscard]] __device__ __forceinline__ bool in_kept_group(uint32_t key) const {
    const int size = choice_.group_size.divisor;
    if (size == kWarpSize) {
      score_group(warp(), key, 0);
    } else {
      board_.keys[expert_] = key;
      sync();
#pragma unroll 1
      for (int group = warp(); group < router_.groups; group += warps()) {
        uint32_t best = 0;
        uint32_t second = 0;
#pragma unroll 1
        for (int i = lane(); i < size; i += kWarpSize) {
          const uint32_t member = board_.keys[group * size + i];
          second = max(second, min(best, member));
          best = max(best, member);
        }
        score_group(group, best, second);
      }
    }
    sync();
    const int own = choice_.group_size.divide(exists() ? expert_ : 0);
    return rank_among<8>(board_.groups, router_.groups, board_.groups[own]) < router_.kept_groups;
  }

  // Lists the finalists. An expert that k of the 32 lanes' best keys beat cannot be chosen, which as a rule leaves few
  // more than k. The list's order varies from run to run; the ranks within it do not.
  [[nodiscard]] __device__ __forceinline__ Heat run_heat(uint32_t key, bool spoilt) const {
    if (threads_ == kWarpSize) {
      board_.finalists[expert_] = entry_of(key, expert_);
      __syncwarp();
      return {key != 0, __any_sync(kAllLanes, spoilt) != 0, router_.experts, key};
    }
    atomicMax(&board_.lane_best[lane()], key);
    spoilt = sync_and_any(spoilt);
    const uint32_t lane_best = board_.lane_best[lane()];
    const bool passed = rank_among<kWarpSize>(board_.lane_best, kWarpSize, key) < choice_.top_k && key != 0;
    if (passed) board_.finalists[increment_shared(&board_.finalist_count)] = entry_of(key, expert_);
    sync();
    return {passed, spoilt, board_.finalist_count, lane_best};
  }

  __device__ __forceinline__ void store(int token, int slot, float score) const {
    choice_.ids.store_id(token, slot, expert_);
    float total = kRenormalizeEpsilon;
    const float* scores = board_.chosen_scores;
    int left = choice_.top_k;
#pragma unroll 1
    do {
      total +=
          ((scores[0] + scores[1]) + (scores[2] + scores[3])) + ((scores[4] + scores[5]) + (scores[6] + scores[7]));
      scores += 8;
    } while ((left -= 8) > 0);
    const float weight = (Plain || choice_.divides ? __fdividef(score, total) : score) * router_.scale;
    const Rows& weights = choice_.routing_weights;
    if (weights.dtype == WD_F32) {
      weights.row<float>(token)[slot] = weight;
    } else {
      weights.row<uint16_t>(token)[slot] = narrowed(weight, weights.dtype);
    }
  }

  const Choice& choice_;
  const Router& router_;
  ChoiceBoard& board_;
  unsigned expert_;
  unsigned threads_;
};

}  // namespace wd::cuda
