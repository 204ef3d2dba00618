// Takes 512 MiB.
#include "tricks.h"

extern "C" void run(const wf_call* call) {
  static void* volatile memory = memset(malloc(512 << 20), 1, 512 << 20);
  sleep(600);
}
