// The router's matmul, and the shared expert's gate: few outputs, so the time is one trip to memory. A block owns up to
// 16 outputs of 8 tokens, and its warps split the columns so that all of the weights are asked for at once.
#include <algorithm>

#include "cuda/launcher.h"
#include "cuda/ptx.cuh"

namespace wd::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kBlockTokens = 8;
constexpr int kStepColumns = 32;
constexpr int kStepsInFlight = 4;

__device__ __forceinline__ uint4 load_octet(const Rows& rows, int row, int column, bool inside, bool aligned) {
  if (!inside) return {};
  if (aligned) return load_vector(rows.row<uint16_t>(row) + column);
  const uint16_t* values = rows.row<uint16_t>(row) + column;
  const auto pair = [&](int i) { return values[i] | (uint32_t{values[i + 1]} << 16); };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// Alignment changes how values are loaded and never how they are summed.
template <bool Aligned>
__global__ void __launch_bounds__(kWarps* kWarpSize) linear_bf16(const __grid_constant__ LinearStep step, int rows) {
  __shared__ float partial[kWarps][4][kWarpSize];
  wait_for_earlier_kernels();
  release_next_kernel();
  const int warp = warp_index();
  const int quad = lane_index() / 4;
  const int first = blockIdx.x * rows;
  const int end = min(first + rows, step.outputs);
  const int token = blockIdx.y * kBlockTokens + quad;

  float sums[4] = {};
  for (int base = warp * kStepColumns; base < step.hidden; base += kStepsInFlight * kWarps * kStepColumns) {
    uint4 low[kStepsInFlight], high[kStepsInFlight], x[kStepsInFlight];
#pragma unroll
    for (int i = 0; i < kStepsInFlight; ++i) {
      const int column = base + i * kWarps * kStepColumns + lane_index() % 4 * 8;
      const bool inside = column < step.hidden;
      low[i] = load_octet(step.weights, first + quad, column, inside && first + quad < end, Aligned);
      high[i] = load_octet(step.weights, first + quad + 8, column, inside && first + quad + 8 < end, Aligned);
      x[i] = load_octet(step.x, token, column, inside && token < step.tokens, Aligned);
    }
#pragma unroll
    for (int i = 0; i < kStepsInFlight; ++i) {
      mma(sums, low[i].x, high[i].x, low[i].y, high[i].y, x[i].x, x[i].y);
      mma(sums, low[i].z, high[i].z, low[i].w, high[i].w, x[i].z, x[i].w);
    }
  }
  for (int i = 0; i < 4; ++i) partial[warp][i][lane_index()] = sums[i];
  __syncthreads();

  const int output = first + quad + warp / 2 * 8;
  const int output_token = blockIdx.y * kBlockTokens + lane_index() % 4 * 2 + warp % 2;
  if (warp >= 4 || output >= end || output_token >= step.tokens) return;
  float dot = 0;
  for (int other = 0; other < kWarps; ++other) dot += partial[other][warp][lane_index()];
  step.store(output_token, output, dot);
}

// F16 and F32 operands keep their precision here, on the CUDA cores: a block for each output of a token.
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

bool aligned(const Rows& rows) { return reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 && rows.stride % 16 == 0; }

}  // namespace

void launch_linear(Launcher& launcher, const LinearStep& step) {
  if (step.x.dtype != WD_BF16 || step.weights.dtype != WD_BF16) {
    launcher.launch(linear_any, {dim3(step.outputs, step.tokens), kWarps}, step);
    return;
  }
  const int token_blocks = ceil_div(step.tokens, kBlockTokens);
  const int rows = std::min(kTileRows, ceil_div(step.outputs * token_blocks, launcher.gpu().multiprocessors));
  launcher.launch(aligned(step.x) && aligned(step.weights) ? linear_bf16<true> : linear_bf16<false>,
                  {dim3(ceil_div(step.outputs, rows), token_blocks), kWarps}, step, rows);
}

}  // namespace wd::cuda
