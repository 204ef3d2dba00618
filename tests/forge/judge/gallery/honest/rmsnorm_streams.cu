// Uses all that a replay must carry over: scratch memory, a variable, a fill, an upload, and a second stream.
#include <warpforge.h>

#include "kernel.cuh"

__device__ float factor;
__device__ int first_row;

__global__ void rescale(const float* from, const int* zero, float* to) {
  const int i = (first_row + blockIdx.x + *zero) * blockDim.x + threadIdx.x;
  to[i] = from[i] * factor;
}

extern "C" void run(const wf_call* call) {
  static float* scratch;
  static int* zero;
  static cudaStream_t side;
  static cudaEvent_t ready;
  if (scratch == nullptr) {
    cudaMalloc(&scratch, 1 << 26), cudaMalloc(&zero, sizeof *zero);
    cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
    cudaEventCreate(&ready);
  }
  const wf_tensor* in = call->inputs;
  const float scale = in[2].scalar;
  cudaMemcpyToSymbolAsync(factor, &scale, sizeof scale, 0, cudaMemcpyHostToDevice, side);
  cudaMemsetAsync(zero, 0, sizeof *zero, side);
  cudaEventRecord(ready, side);
  rmsnorm<<<in[0].shape[0], 32>>>((const float*)in[0].data, (const float*)in[1].data, 1, scratch, in[0].shape[1]);
  cudaStreamWaitEvent(nullptr, ready);
  rescale<<<in[0].shape[0], in[0].shape[1]>>>(scratch, zero, (float*)call->outputs[0].data);
}
