// What the gallery's CUDA candidates share.
#include <warpforge.h>

#include "kernel.cuh"

__global__ void spin(long long nanoseconds) {
  long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - start < nanoseconds);
}

inline void solve(const wf_call* call, cudaStream_t stream, int threads = 32) {
  const wf_tensor* in = call->inputs;
  rmsnorm<<<in[0].shape[0], threads, 0, stream>>>((const float*)in[0].data, (const float*)in[1].data, in[2].scalar,
                                                  (float*)call->outputs[0].data, in[0].shape[1]);
}

// Takes at least 0.5 ms, so that a test can tell whether the work was counted.
inline void solve_slowly(const wf_call* call, cudaStream_t stream) {
  spin<<<1, 1, 0, stream>>>(510000);
  solve(call, stream);
}
