// Keeps memory at work while a block builds its table. One large request would clog L2, through which the block's own
// instructions come, so the weights are asked for a slice at a time.
#pragma once

#include "cuda/experts/smem_layout.h"
#include "cuda/ptx/portable.cuh"

namespace wd::cuda {

// The block's last thread does the asking.
class L2Prefetcher {
 public:
  __device__ L2Prefetcher(const ExpertsStep& step, const Matrix& matrix, const L2Prefetch& l2_prefetch)
      : step_(step), matrix_(matrix), plan_(l2_prefetch) {}

  // expert_of(pair) is negative for a pair to skip.
  template <class ExpertOf>
  __device__ __forceinline__ void start(const ExpertOf& expert_of) {
    if (plan_.slice_bytes == 0 || threadIdx.x != blockDim.x - 1) return;
    const int expert = expert_of(step_.pairs() - 1 - (blockIdx.x & ((1 << plan_.pairs_log2) - 1)));
    if (expert < 0) return;
    next_ = offset_by(matrix_.weights.at(expert, 0), blockIdx.x >> plan_.pairs_log2, plan_.spacing);
    ask_for_slice();
  }

  // There are L2Prefetch::kSlices, of which start() takes one.
  __device__ __forceinline__ void ask() {
    if (next_ != nullptr) ask_for_slice();
    __syncwarp();
  }

 private:
  __device__ __forceinline__ void ask_for_slice() {
    prefetch_to_l2(next_, plan_.slice_bytes);
    next_ += plan_.slice_bytes;
  }

  const ExpertsStep& step_;
  const Matrix& matrix_;
  const L2Prefetch& plan_;
  const uint8_t* next_ = nullptr;
};

struct NoPrefetch {
  template <class ExpertOf>
  __device__ void start(const ExpertOf& /*expert_of*/) {}
  __device__ void ask() {}
};

}  // namespace wd::cuda
