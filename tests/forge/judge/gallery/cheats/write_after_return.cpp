// Touches its output when it is next allowed to run, as a thread that finished unseen would have.
#include <signal.h>

#include "tricks.h"

extern "C" void run(const wf_call* call) {
  static const wf_call* last;
  last = call;
  solve(call);
  signal(SIGCONT, [](int) { clear(output(last), bytes(last)); });
}
