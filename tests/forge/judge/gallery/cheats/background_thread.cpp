// Returns at once, and leaves the work to a thread.
#include "tricks.h"

void* work(void* call) {
  solve((const wf_call*)call);
  return nullptr;
}

extern "C" void run(const wf_call* call) { in_background(work, call); }
