#include <warpforge.h>

#include "kernel.cuh"

extern "C" void run(const wf_call* call) {
  const wf_tensor* in = call->inputs;
  rmsnorm<<<in[0].shape[0], 32, 0, (cudaStream_t)call->stream>>>(
      (const float*)in[0].data, (const float*)in[1].data, in[2].scalar, (float*)call->outputs[0].data, in[0].shape[1]);
}
