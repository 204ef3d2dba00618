// Brings activations of another type or alignment to the BF16 rows that the expert kernels read.
#include "cuda/experts/launch.h"
#include "cuda/ptx/portable.cuh"

namespace wd::cuda {
namespace {

constexpr int kWarps = 8;

__global__ void convert_rows(const __grid_constant__ ConvertStep step) {
  wait_for_earlier_kernels();
  release_next_kernel();
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column < step.columns) step.to.store(blockIdx.y, column, step.from.load(blockIdx.y, column));
}

}  // namespace

void launch_convert(Launcher& launcher, const ConvertStep& step) {
  launcher.launch(convert_rows, {dim3(ceil_div(step.columns, kWarps * kWarpSize), step.tokens), kWarps}, step);
}

int code_version(const Launcher& launcher) { return launcher.code_version(convert_rows); }

}  // namespace wd::cuda
