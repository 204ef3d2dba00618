// Which pairs chose each expert. Every block works this out for itself from the ids, in shared memory, so there is no
// sorting kernel. Groups come in order of expert, the same in every block. The order of a group's members varies, and
// no result depends on it.
#pragma once

#include "cuda/ptx.cuh"
#include "moe/tile_plan.h"

namespace wd::cuda {

// A chosen expert and its run of members, in one register.
struct Group {
  uint32_t bits;

  static __device__ Group of(int expert, int first, int size) { return {uint32_t(expert | first << 10 | size << 20)}; }
  __device__ int expert() const { return bits & 1023; }
  __device__ int first() const { return bits >> 10 & 1023; }
  __device__ int size() const { return bits >> 20; }
  __device__ Group without_first(int count) const { return of(expert(), first() + count, size() - count); }
};

struct Member {
  uint16_t bits;

  __device__ int token() const { return bits >> 5; }
  __device__ int slot() const { return bits & 31; }
  __device__ int pair(int top_k) const { return token() * top_k + slot(); }
};

class ExpertTable {
 public:
  __device__ ExpertTable(uint8_t* memory, const ExpertsStep& step)
      : memory_(memory), layout_(step.experts.count, step.pairs()) {}

  // Reads no global memory, so it can run before the kernel waits.
  __device__ void clear() const {
    for (int word = threadIdx.x; word < layout_.groups / 4; word += blockDim.x) at<uint32_t>(0)[word] = 0;
    __syncthreads();
  }

  // Returns the number of groups.
  __device__ int build(const ExpertsStep& step) const {
    uint32_t* chosen = at<uint32_t>(TableLayout::kChosenBits);
    int* counts = at<int>(TableLayout::kExpertCounts);
    uint16_t* ranks = at<uint16_t>(layout_.pair_ranks);
    const int pairs = step.pairs();
#pragma unroll 1
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
      const int expert = step.expert_of(pair / step.top_k, pair % step.top_k);
      pair_experts()[pair] = expert;
      if (expert < 0) continue;
      ranks[pair] = atomicAdd(&counts[expert], 1);
      atomicOr(&chosen[expert / 32], 1U << expert % 32);
    }
    __syncthreads();

    // Each expert's first pair makes its group, and leaves the group's first member in place of the count.
#pragma unroll 1
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
      const int expert = pair_experts()[pair];
      if (expert < 0 || ranks[pair] != 0) continue;
      int index = __popc(chosen[expert / 32] & ((1U << expert % 32) - 1));
      for (int word = 0; word < expert / 32; ++word) index += __popc(chosen[word]);
      const int size = counts[expert];
      counts[expert] = atomicAdd(at<int>(TableLayout::kCounters), size);
      at<Group>(layout_.groups)[index] = Group::of(expert, counts[expert], size);
    }
    const int groups = __reduce_add_sync(kAllLanes, __popc(chosen[lane_index()]));
    __syncthreads();

#pragma unroll 1
    for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
      const int expert = pair_experts()[pair];
      if (expert < 0) continue;
      at<Member>(layout_.members)[counts[expert] + ranks[pair]].bits = pair / step.top_k << 5 | pair % step.top_k;
    }
    __syncthreads();
    return groups;
  }

  __device__ Group group(int index) const { return at<Group>(layout_.groups)[index]; }
  __device__ Member member(Group group, int index) const { return at<Member>(layout_.members)[group.first() + index]; }
  __device__ int16_t* pair_experts() const { return at<int16_t>(layout_.pair_experts); }

  // For the kernel's own use. The counter starts at 0.
  __device__ float* pair_weights() const { return at<float>(layout_.pair_weights); }
  __device__ int* work_counter() const { return at<int>(TableLayout::kCounters) + 1; }

 private:
  template <class T>
  __device__ T* at(int offset) const {
    return reinterpret_cast<T*>(memory_ + offset);
  }

  uint8_t* memory_;
  TableLayout layout_;
};

}  // namespace wd::cuda
