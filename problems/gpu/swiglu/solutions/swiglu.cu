// One 16-byte pack of each input to a thread, with the hardware's exponential and reciprocal. The inputs are read with
// an evict-first hint, so that they displace their own lines in L2 and not dirty ones.
#include <cuda_bf16.h>
#include <warpforge.h>

namespace {

constexpr int kThreads = 128;     // tune: 64 128 256
constexpr int kStreamLoads = 1;   // tune: 0 1
constexpr int kStreamStores = 0;  // tune: 0 1
constexpr float kLog2E = 1.44269504F;
static_assert(14336 / 8 % kThreads == 0, "a row is a whole number of blocks, so no thread checks a bound");

union Pack {
  uint4 bits;
  __nv_bfloat162_raw pairs[4];
};

__device__ Pack load(const uint4* from) { return {kStreamLoads ? __ldcs(from) : __ldg(from)}; }

__device__ void store(uint4* to, const Pack& pack) {
  if constexpr (kStreamStores) {
    __stcs(to, pack.bits);
  } else {
    *to = pack.bits;
  }
}

__device__ float silu(float x) {
  float sigmoid = -kLog2E * x;
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  return x * sigmoid;
}

__global__ void __launch_bounds__(kThreads) swiglu(const uint4* gate, const uint4* up, uint4* y) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const Pack gates = load(gate + at), ups = load(up + at);
  Pack result;
  for (int i = 0; i < 4; ++i) {
    const float2 g = __bfloat1622float2(gates.pairs[i]), u = __bfloat1622float2(ups.pairs[i]);
    result.pairs[i] = __floats2bfloat162_rn(silu(g.x) * u.x, silu(g.y) * u.y);
  }
  store(y + at, result);
}

}  // namespace

extern "C" void run(const wf_call* call) {
  const int64_t blocks = call->outputs[0].elements / 8 / kThreads;
  if (blocks == 0) return;
  swiglu<<<blocks, kThreads, 0, (cudaStream_t)call->stream>>>(
      (const uint4*)call->inputs[0].data, (const uint4*)call->inputs[1].data, (uint4*)call->outputs[0].data);
}
