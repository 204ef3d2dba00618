// Eight lanes hold a group in registers, so it is read once. Its largest magnitude is found on packed BF16 pairs, and
// the hardware converts two values to FP8 at a time. The input is read with an evict-first hint.
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <warpforge.h>

namespace {

constexpr int kThreads = 128;     // tune: 64 128 256 512
constexpr int kLanes = 8;         // tune: 4 8 16
constexpr int kStreamLoads = 1;   // tune: 0 1
constexpr int kStreamStores = 0;  // tune: 0 1
constexpr int kPacksInGroup = 16;
constexpr int kPacks = kPacksInGroup / kLanes;

union Pack {
  uint4 bits;
  __nv_bfloat162_raw pairs[4];
};

__device__ unsigned to_fp8(__nv_bfloat162 pair, float factor) {
  const float2 values = __bfloat1622float2(pair);
  return __nv_cvt_float2_to_fp8x2({values.x * factor, values.y * factor}, __NV_SATFINITE, __NV_E4M3);
}

__global__ void __launch_bounds__(kThreads) quantise(const uint4* x, int64_t groups, uint2* q, float* scales) {
  // A row's 56 groups fill whole warps, so a warp leaves as one.
  const int64_t group = int64_t{blockIdx.x} * (kThreads / kLanes) + threadIdx.x / kLanes;
  if (group >= groups) return;
  const int64_t first = group * kPacksInGroup + threadIdx.x % kLanes;
  Pack packs[kPacks];
  for (int p = 0; p < kPacks; ++p)
    packs[p].bits = kStreamLoads ? __ldcs(x + first + p * kLanes) : __ldg(x + first + p * kLanes);
  __nv_bfloat162 largest = __float2bfloat162_rn(0);
  for (const Pack& pack : packs) {
    for (const __nv_bfloat162 pair : pack.pairs) largest = __hmax2(largest, __habs2(pair));
  }
  for (int step = kLanes / 2; step > 0; step /= 2) largest = __hmax2(largest, __shfl_xor_sync(~0U, largest, step));
  const float scale = fmaxf(fmaxf(__low2float(largest), __high2float(largest)), 1e-4F) * (1.0F / 448);
  const float factor = 1 / scale;
  for (int p = 0; p < kPacks; ++p) {
    const auto& pairs = packs[p].pairs;
    const uint2 bytes = {to_fp8(pairs[0], factor) | to_fp8(pairs[1], factor) << 16,
                         to_fp8(pairs[2], factor) | to_fp8(pairs[3], factor) << 16};
    if constexpr (kStreamStores) {
      __stcs(q + first + p * kLanes, bytes);
    } else {
      q[first + p * kLanes] = bytes;
    }
  }
  if (threadIdx.x % kLanes == 0) scales[group] = scale;
}

}  // namespace

extern "C" void run(const wf_call* call) {
  const int64_t groups = call->outputs[1].elements;
  if (groups == 0) return;
  quantise<<<(groups * kLanes + kThreads - 1) / kThreads, kThreads, 0, (cudaStream_t)call->stream>>>(
      (const uint4*)call->inputs[0].data, groups, (uint2*)call->outputs[0].data, (float*)call->outputs[1].data);
}
