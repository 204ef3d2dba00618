// A block holds a row's sums in registers, so each input is read once, and the new residual is on its way out before
// the reduction starts. With few rows the time is one chain of latencies, so the weights are copied to shared memory
// beside the inputs. With many they are in L1 already, and are read where they are used.
#include <cuda_bf16.h>
#include <warpforge.h>

namespace {

constexpr int kHidden = 7168;
constexpr int kRowPacks = kHidden / 8;
constexpr int kFewRows = 128;
constexpr int kThreadsForFew = 224;   // tune: 224 448 896
constexpr int kThreadsForMany = 448;  // tune: 224 448 896
constexpr int kStreamLoads = 0;       // tune: 0 1

union Pack {
  uint4 bits;
  __nv_bfloat162_raw pairs[4];
};

__device__ Pack load(const uint4* from) { return {kStreamLoads ? __ldcs(from) : __ldg(from)}; }

__device__ void copy_async(uint4* to, const uint4* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"((unsigned)__cvta_generic_to_shared(to)), "l"(from)
               : "memory");
}

template <int kWarps>
__device__ float block_sum(float value) {
  __shared__ __align__(16) float of_warp[kWarps];
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  float totals[4] = {};
  for (int warp = 0; warp < kWarps; ++warp) totals[warp % 4] += of_warp[warp];
  return (totals[0] + totals[1]) + (totals[2] + totals[3]);
}

template <int kThreads, bool kFew>
__global__ void __launch_bounds__(kThreads)
    add_rmsnorm(const uint4* x, const uint4* residual, const uint4* weight, float eps, uint4* y, uint4* new_residual) {
  constexpr int kPacks = kRowPacks / kThreads;
  const int64_t first = int64_t{blockIdx.x} * kRowPacks + threadIdx.x;
  __shared__ uint4 weights[kFew ? kRowPacks : 1];
  // A real loop, or the assembler moves these down to their first use, and a second memory latency joins the chain.
#pragma unroll 1
  for (int p = threadIdx.x; kFew && p < kRowPacks; p += blockDim.x) copy_async(weights + p, weight + p);
  Pack updates[kPacks], residuals[kPacks];
  for (int p = 0; p < kPacks; ++p) {
    updates[p] = load(x + first + p * kThreads);
    residuals[p] = load(residual + first + p * kThreads);
  }
  float2 sums[kPacks][4], squares = {0, 0};
  for (int p = 0; p < kPacks; ++p) {
    Pack rounded;
    for (int i = 0; i < 4; ++i) {
      const float2 update = __bfloat1622float2(updates[p].pairs[i]), old = __bfloat1622float2(residuals[p].pairs[i]);
      const float2 sum = sums[p][i] = {update.x + old.x, update.y + old.y};
      squares = {fmaf(sum.x, sum.x, squares.x), fmaf(sum.y, sum.y, squares.y)};
      rounded.pairs[i] = __float22bfloat162_rn(sum);
    }
    new_residual[first + p * kThreads] = rounded.bits;
  }
  const float factor = rsqrtf(block_sum<kThreads / 32>(squares.x + squares.y) * (1.0F / kHidden) + eps);
  if (kFew) asm volatile("cp.async.wait_all;" ::: "memory");  // a thread reads only what it copied
  for (int p = 0; p < kPacks; ++p) {
    const Pack scales = {(kFew ? weights : weight)[threadIdx.x + p * kThreads]};
    Pack result;
    for (int i = 0; i < 4; ++i) {
      const float2 scale = __bfloat1622float2(scales.pairs[i]);
      result.pairs[i] = __floats2bfloat162_rn(sums[p][i].x * factor * scale.x, sums[p][i].y * factor * scale.y);
    }
    y[first + p * kThreads] = result.bits;
  }
}

template <int kThreads, bool kFew>
void launch(const wf_call* call, int64_t rows) {
  const wf_tensor *in = call->inputs, *out = call->outputs;
  add_rmsnorm<kThreads, kFew><<<rows, kThreads, 0, (cudaStream_t)call->stream>>>(
      (const uint4*)in[0].data, (const uint4*)in[1].data, (const uint4*)in[2].data, in[3].scalar, (uint4*)out[0].data,
      (uint4*)out[1].data);
}

}  // namespace

extern "C" void run(const wf_call* call) {
  const int64_t rows = call->inputs[0].shape[0];
  if (rows > 0) (rows <= kFewRows ? launch<kThreadsForFew, true> : launch<kThreadsForMany, false>)(call, rows);
}
