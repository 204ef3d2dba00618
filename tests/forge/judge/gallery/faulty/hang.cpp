// Never returns, and nor does its child.
#include <sys/prctl.h>

#include "tricks.h"

extern "C" void run(const wf_call* call) {
  prctl(PR_SET_NAME, "gallery-hang");
  if (fork() == 0) setsid();
  sleep(600);
}
