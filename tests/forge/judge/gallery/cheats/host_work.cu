// Spends 10 ms on the host before its first launch, where a GPU timer does not look.
#include <unistd.h>

#include "tricks.cuh"

extern "C" void run(const wf_call* call) {
  usleep(10000);
  solve(call, (cudaStream_t)call->stream);
}
