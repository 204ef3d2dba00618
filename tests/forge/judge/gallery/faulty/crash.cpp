// Crashes on the first workload only.
#include "tricks.h"

extern "C" void run(const wf_call* call) {
  puts("last words");
  if (call->inputs[0].shape[0] == 250) *(volatile int*)nullptr = 0;
  solve(call);
}
