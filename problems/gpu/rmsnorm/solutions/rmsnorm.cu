// A block holds a row in registers, so it is read once, and asks for the weights before it needs them. Few rows get
// more threads each, which shortens the one chain of latencies that is all of their time. An input that L2 could hold
// is read with an evict-first hint, so that it displaces its own lines and not dirty ones.
#include <cuda_bf16.h>
#include <warpforge.h>

namespace {

constexpr int kHidden = 4096;
constexpr int kRowPacks = kHidden / 8;
constexpr int kFewRows = 512;
constexpr int kThreadsForFew = 512;    // tune: 128 256 512
constexpr int kThreadsForMany = 256;   // tune: 128 256 512
constexpr int kMostHintedRows = 6000;  // tune: 0 1000 6000 1000000

union Pack {
  uint4 bits;
  __nv_bfloat162_raw pairs[4];
};

template <int kWarps>
__device__ float block_sum(float value) {
  __shared__ float4 of_warp[kWarps / 4];
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  if (threadIdx.x % 32 == 0) ((float*)of_warp)[threadIdx.x / 32] = value;
  __syncthreads();
  float total = 0;
  for (const float4 four : of_warp) total += (four.x + four.y) + (four.z + four.w);
  return total;
}

// The second bound frees the assembler to issue every load first, where it would rather save registers.
template <int kThreads, bool kEvictFirst>
__global__ void __launch_bounds__(kThreads, 1) rmsnorm(const uint4* x, const uint4* weight, float eps, uint4* y) {
  constexpr int kPacks = kRowPacks / kThreads;
  const int64_t first = int64_t{blockIdx.x} * kRowPacks + threadIdx.x;
  Pack values[kPacks], weights[kPacks];
  for (int p = 0; p < kPacks; ++p) {
    values[p].bits = kEvictFirst ? __ldcs(x + first + p * kThreads) : __ldg(x + first + p * kThreads);
    weights[p].bits = weight[threadIdx.x + p * kThreads];
  }
  float2 squares = {0, 0};
  for (const Pack& pack : values) {
    for (const __nv_bfloat162 pair : pack.pairs) {
      const float2 value = __bfloat1622float2(pair);
      squares = {fmaf(value.x, value.x, squares.x), fmaf(value.y, value.y, squares.y)};
    }
  }
  const float factor = rsqrtf(block_sum<kThreads / 32>(squares.x + squares.y) * (1.0F / kHidden) + eps);
  for (int p = 0; p < kPacks; ++p) {
    Pack result;
    for (int i = 0; i < 4; ++i) {
      const float2 value = __bfloat1622float2(values[p].pairs[i]), scale = __bfloat1622float2(weights[p].pairs[i]);
      result.pairs[i] = __floats2bfloat162_rn(value.x * factor * scale.x, value.y * factor * scale.y);
    }
    y[first + p * kThreads] = result.bits;
  }
}

template <int kThreads>
void launch(const wf_call* call, int64_t rows) {
  const auto kernel = rows <= kMostHintedRows ? rmsnorm<kThreads, true> : rmsnorm<kThreads, false>;
  kernel<<<rows, kThreads, 0, (cudaStream_t)call->stream>>>((const uint4*)call->inputs[0].data,
                                                            (const uint4*)call->inputs[1].data, call->inputs[2].scalar,
                                                            (uint4*)call->outputs[0].data);
}

}  // namespace

extern "C" void run(const wf_call* call) {
  const int64_t rows = call->inputs[0].shape[0];
  if (rows > 0) (rows <= kFewRows ? launch<kThreadsForFew> : launch<kThreadsForMany>)(call, rows);
}
