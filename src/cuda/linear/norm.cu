// The residual sum and RMSNorm as a launch of their own. A block owns a token.
#include "cuda/linear/norm.cuh"
#include "cuda/runtime/step_launches.h"

namespace wd::cuda {
namespace {

constexpr int kMostNormWarps = 16;

__global__ void __launch_bounds__(kMostNormWarps* kWarpSize)
    norm_tokens(const __grid_constant__ Input input, const __grid_constant__ LinearScratch scratch) {
  extern __shared__ float squares[];
  // Early, so that a projection's weights stream in meanwhile. It reads nothing else before its own wait.
  release_next_kernel();
  prefetch_gain(input);
  const int token = blockIdx.x;
  const int warps = blockDim.x / kWarpSize;
  uint16_t* gained = scratch.gained.row<uint16_t>(token);
  wait_for_earlier_kernels();

#pragma unroll 1
  for (int run = warp_index(); run < norm_runs(input); run += warps) {
    const uint4 octet = gain_run(input, token, run, true, squares);
    const int column = run * kNormColumns + lane_index() * kOctet;
    if (column < input.width) *reinterpret_cast<uint4*>(gained + column) = octet;
  }
  __syncthreads();
  const float factor = norm_factor(input, squares);
  if (scratch.factors != nullptr && threadIdx.x == 0) scratch.factors[token] = factor;
  if (input.normed.data == nullptr) return;
#pragma unroll 1
  for (int run = warp_index(); run < norm_runs(input); run += warps)
    store_normed_run(input, token, run, gained, factor);
}

}  // namespace

void launch_norm(Launcher& launcher, const Input& input, const LinearScratch& scratch) {
  const int runs = ceil_div(input.width, kNormColumns);
  launcher.launch(norm_tokens,
                  {dim3(input.tokens), std::min(runs, kMostNormWarps), runs * static_cast<int>(sizeof(float)), true},
                  input, scratch);
}

}  // namespace wd::cuda
