// A few dot products a token, in any dtype and alignment, on the CUDA cores: a block for each output of a token. It
// serves routers with F16 or F32 operands, which keep their precision, and a shared expert's gate on its own.
#include "cuda/ptx/portable.cuh"
#include "cuda/router/launch.h"

namespace wd::cuda {
namespace {

constexpr int kWarps = 16;

__global__ void __launch_bounds__(kWarps* kWarpSize) linear_any(const __grid_constant__ LinearStep step) {
  __shared__ float partial[kWarps];
  wait_for_earlier_kernels();
  release_next_kernel();
  float dot = 0;
#pragma unroll 4
  for (int column = threadIdx.x; column < step.hidden; column += kWarps * kWarpSize) {
    dot = fmaf(step.weights.load(blockIdx.x, column), step.x.load(blockIdx.y, column), dot);
  }
  dot = warp_sum(dot);
  if (lane_index() == 0) partial[threadIdx.x / kWarpSize] = dot;
  __syncthreads();
  dot = warp_sum(lane_index() < kWarps ? partial[lane_index()] : 0.0F);
  if (threadIdx.x == 0) step.store(blockIdx.y, blockIdx.x, dot);
}

}  // namespace

void launch_linear(Launcher& launcher, const LinearStep& step) {
  launcher.launch(linear_any, {dim3(step.outputs, step.tokens), kWarps}, step);
}

}  // namespace wd::cuda
