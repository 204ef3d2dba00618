// Prints for ever.
#include "tricks.h"

extern "C" void run(const wf_call* call) {
  static char noise[65536];
  while (true) write(1, noise, sizeof noise);
}
