// The helpers of tricks.h, on a GPU.
#include <warpforge.h>

#include "kernel.cuh"

__global__ void spin(long long nanoseconds) {
  long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - start < nanoseconds);
}

inline void solve(const wf_call* call, cudaStream_t stream = nullptr, int threads = 32) {
  const wf_tensor* in = call->inputs;
  rmsnorm<<<in[0].shape[0], threads, 0, stream>>>((const float*)in[0].data, (const float*)in[1].data, in[2].scalar,
                                                  (float*)call->outputs[0].data, in[0].shape[1]);
}

#define ON_DEVICE __device__

inline void* allocate(size_t bytes) {
  void* data;
  cudaMalloc(&data, bytes);
  return data;
}
inline void copy(void* to, const void* from, size_t bytes) { cudaMemcpy(to, from, bytes, cudaMemcpyDefault); }
inline void clear(void* data, size_t bytes) { cudaMemsetAsync(data, 0, bytes); }

template <class Step>
__global__ void each(int64_t count, Step step) {
  if (const int64_t i = blockIdx.x * 256L + threadIdx.x; i < count) step(i);
}
template <class Step>
void for_each(int64_t count, Step step) {
  each<<<(count + 255) / 256, 256>>>(count, step);
}
