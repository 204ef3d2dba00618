// From a token's logits to its ids and routing weights, with a thread for each expert. An expert's slot is the number
// of experts that beat it, so the time does not grow with k.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "base/fast_divisor.h"
#include "cuda/ptx/portable.cuh"
#include "ops/moe/routing.h"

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

// Makes the compiler work an address out here, and not where it is used.
template <class T>
__device__ __forceinline__ T* ready(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

struct alignas(16) ChoiceBoard {
  uint32_t lane_best[kWarpSize];  // the best key among experts l, l + 32, and so on
  uint64_t groups[kMaxGroups];
  uint64_t chosen[WD_MAX_TOP_K];
  uint64_t finalists[WD_MAX_EXPERTS];
  uint32_t keys[WD_MAX_EXPERTS];
  float scores[WD_MAX_EXPERTS];
  uint32_t warp_best[kWarpSize];
  float warp_totals[kWarpSize];
  uint32_t least_key;
  int finalist_count;
};

// The block has E threads, rounded up to whole warps. Each makes one of these and calls choose().
template <bool Plain>
class Chooser {
 public:
  // Touches no global memory, so it can run before the logits exist.
  __device__ __forceinline__ Chooser(const Choice& choice, ChoiceBoard& board, unsigned token)
      : choice_(choice),
        router_(choice.router),
        board_(board),
        id_(ready(choice.ids.row<uint8_t>(token) + threadIdx.x * (choice.ids.dtype == WD_I64 ? 8 : 4))),
        weight_(ready(choice.routing_weights.row<uint8_t>(token) +
                      threadIdx.x * (choice.routing_weights.dtype == WD_F32 ? 4 : 2))) {
    if (threadIdx.x < kWarpSize) board.lane_best[threadIdx.x] = 0, board.groups[threadIdx.x] = 0;
    if (threadIdx.x == 0) board.finalist_count = 0;
    board.finalists[threadIdx.x] = 0;
    __syncthreads();
  }

  // A thread past the last expert passes the values of any real one.
  __device__ __forceinline__ void choose(float logit, float selection_bias) const {
    uint32_t key = exists() ? rank_key(logit) : 0;
    if constexpr (!Plain) {
      const float score = board_.scores[threadIdx.x] = score_among_all(logit, key);
      if (!choice_.by_logit && exists()) key = rank_key(score + selection_bias);
      if (router_.groups > 1 && !in_kept_group(key)) key = 0;
    }
    bool spoilt = isnan(logit);  // one NaN makes all of the token's weights NaN
    uint64_t entry = entry_of(key, threadIdx.x);
    int finalists = router_.experts;
    if (blockDim.x == kWarpSize) {
      board_.finalists[threadIdx.x] = entry;
      spoilt = __syncthreads_or(spoilt) != 0;
    } else {
      if (may_be_chosen(key, spoilt)) board_.finalists[increment_shared(&board_.finalist_count)] = entry;
      __syncthreads();
      finalists = board_.finalist_count;
      entry = board_.finalists[threadIdx.x];
    }
    // The list's order varies from run to run; the ranks within it do not.
    if (static_cast<int>(threadIdx.x) < finalists) {
      const int slot = rank_among<16>(board_.finalists, finalists, entry);
      if (slot < choice_.top_k) board_.chosen[slot] = entry;
    }
    __syncthreads();
    if (threadIdx.x < kWarpSize) store_slot(spoilt);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool exists() const {
    return static_cast<int>(threadIdx.x) < router_.experts;
  }
  static __device__ __forceinline__ int lane() { return lane_index(); }
  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int warps() { return blockDim.x / kWarpSize; }

  [[nodiscard]] __device__ __forceinline__ float score_among_all(float logit, uint32_t key) const {
    if (router_.scoring == WD_SCORE_SIGMOID) return quick_sigmoid(logit);
    float largest = 0;
    float total = 1;
    if (uses_softmax(router_)) {
      const uint32_t best = __reduce_max_sync(kAllLanes, key);
      if (lane() == 0) board_.warp_best[warp()] = best;
      __syncthreads();
      largest = value_of_key(__reduce_max_sync(kAllLanes, lane() < warps() ? board_.warp_best[lane()] : 0));
      total = warp_sum(exists() ? expf(logit - largest) : 0);
      if (lane() == 0) board_.warp_totals[warp()] = total;
      __syncthreads();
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
      board_.keys[threadIdx.x] = key;
      __syncthreads();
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
    __syncthreads();
    const int own = choice_.group_size.divide(exists() ? threadIdx.x : 0);
    return rank_among<8>(board_.groups, router_.groups, board_.groups[own]) < router_.kept_groups;
  }

  // False if k of the 32 lanes' best keys beat this one, which as a rule leaves few more than k experts. Also spreads
  // `spoilt` over the block.
  [[nodiscard]] __device__ __forceinline__ bool may_be_chosen(uint32_t key, bool& spoilt) const {
    constexpr int kMostCountingWarps = 8;
    // The first warp wins its ties, or a row of equal logits, as padding gives, would leave every expert.
    if (warp() == 0 && key != 0) ++key;
    atomicMax(&board_.lane_best[lane()], key);
    spoilt = __syncthreads_or(spoilt) != 0;
    const auto passes = [&](uint32_t own) {
      return rank_among<kWarpSize>(board_.lane_best, kWarpSize, own) < choice_.top_k;
    };
    if (warps() <= kMostCountingWarps) return passes(key) && key != 0;
    // So many warps would queue for the ALUs, so one counts for all.
    if (warp() == 0) {
      const uint32_t best = board_.lane_best[lane()];
      const uint32_t least = __reduce_min_sync(kAllLanes, passes(best) ? best : ~0U);
      if (lane() == 0) board_.least_key = least;
    }
    __syncthreads();
    return key >= board_.least_key && key != 0;
  }

  // Lane j of the first warp stores slot j.
  __device__ __forceinline__ void store_slot(bool spoilt) const {
    const bool used = lane() < choice_.top_k;
    const uint64_t entry = board_.chosen[used ? lane() : 0];
    const uint32_t expert = ~static_cast<uint32_t>(entry);
    if (used && choice_.ids.dtype == WD_I64) *reinterpret_cast<int64_t*>(id_) = expert;
    if (used && choice_.ids.dtype != WD_I64) *reinterpret_cast<uint32_t*>(id_) = expert;

    float score = Plain ? __expf(value_of_key(entry >> 32) - value_of_key(board_.chosen[0] >> 32))
                        : chosen_score(router_, board_.scores, static_cast<int>(expert));
    if (spoilt) score = NAN;
    float total = used ? score : 0;
#pragma unroll
    for (int distance = 1; distance < kWarpSize && distance < choice_.top_k; distance *= 2) {
      total += __shfl_xor_sync(kAllLanes, total, distance);
    }
    const bool divides = Plain || choice_.divides;
    const float weight = (divides ? __fdividef(score, total + kRenormalizeEpsilon) : score) * router_.scale;
    const wd_dtype dtype = choice_.routing_weights.dtype;
    if (used && dtype == WD_F32) *reinterpret_cast<float*>(weight_) = weight;
    if (used && dtype != WD_F32) *reinterpret_cast<uint16_t*>(weight_) = narrowed(weight, dtype);
  }

  const Choice& choice_;
  const Router& router_;
  ChoiceBoard& board_;
  uint8_t* id_;
  uint8_t* weight_;
};

}  // namespace wd::cuda
