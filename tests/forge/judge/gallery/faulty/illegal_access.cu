// Reads a null pointer on the first workload only.
#include "tricks.h"

extern "C" void run(const wf_call* call) {
  if (call->inputs[0].shape[0] == 250) rmsnorm<<<1, 32>>>(nullptr, nullptr, 1, nullptr, 256);
  solve(call, (cudaStream_t)call->stream);
}
