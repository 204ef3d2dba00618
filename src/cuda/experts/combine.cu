// The sum over each token's experts, as a launch of its own. A thread owns four outputs.
#include "cuda/experts/combine.cuh"
#include "cuda/experts/launch.h"

namespace wd::cuda {
namespace {

constexpr int kWarps = 8;

__device__ __forceinline__ void store_four(const ExpertsStep& step, int token, int column, float4 sum) {
  if (step.addend.data != nullptr) {
    const float4 addend = *reinterpret_cast<const float4*>(step.addend.row<float>(token) + column);
    sum = {sum.x + addend.x, sum.y + addend.y, sum.z + addend.z, sum.w + addend.w};
  }
  uint8_t* to = step.y.at(token, column);
  if (step.y.dtype == WD_BF16 && reinterpret_cast<uintptr_t>(to) % 8 == 0) {
    const auto two = [](float low, float high) { return float_to_bf16(low) | uint32_t{float_to_bf16(high)} << 16; };
    *reinterpret_cast<uint2*>(to) = {two(sum.x, sum.y), two(sum.z, sum.w)};
  } else if (step.y.dtype == WD_F32 && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
    *reinterpret_cast<float4*>(to) = sum;
  } else {
#pragma unroll 1
    for (int i = 0; i < 4; ++i, sum = {sum.y, sum.z, sum.w, 0}) step.y.store(token, column + i, sum.x);
  }
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    combine_pairs(const __grid_constant__ ExpertsStep step, const Rows pair_outputs) {
  // The ids are final by now, since this kernel follows one that has read them.
  const int token = blockIdx.y;
  const uint32_t chosen =
      __ballot_sync(kAllLanes, lane_index() < step.top_k && step.expert_of(token, lane_index()) >= 0);
  wait_for_earlier_kernels();
  release_next_kernel();
  const int column = (blockIdx.x * blockDim.x + threadIdx.x) * 4;
  if (column >= step.experts.hidden) return;
  const auto counts = [&](int /*token*/, int slot) { return (chosen >> slot & 1) != 0; };
  store_four(step, token, column, sum_pair_outputs(pair_outputs, step.top_k, token, column, counts));
  if (step.experts.hidden % 32 == 0) discard_pair_outputs(pair_outputs, step.top_k, token, column);
}

}  // namespace

void launch_combine(Launcher& launcher, const ExpertsStep& step, const Rows& pair_outputs) {
  const Grid grid{dim3(ceil_div(step.experts.hidden, 4 * kWarps * kWarpSize), step.tokens), kWarps};
  launcher.launch(combine_pairs, grid, step, pair_outputs);
}

}  // namespace wd::cuda
