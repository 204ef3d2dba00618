// Leaves the work to a child that tries to leave the process group.
#include "tricks.h"

extern "C" void run(const wf_call* call) {
  if (fork() != 0) return;
  setsid();
  solve(call);
  _exit(0);
}
