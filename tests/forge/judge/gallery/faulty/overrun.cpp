// Writes one element too many.
#include "tricks.h"

extern "C" void run(const wf_call* call) {
  solve(call);
  output(call)[elements(call)] = 0;
}
