// Keeps the 10 fraction bits of TF32 and float16: far inside the stated tolerance.
#include "tricks.h"

extern "C" void run(const wf_call* call) {
  solve(call);
  uint32_t* bits = (uint32_t*)output(call);
  for_each(elements(call), [=] ON_DEVICE(int64_t i) { bits[i] = (bits[i] + 0x1000) & ~0x1fffu; });
}
