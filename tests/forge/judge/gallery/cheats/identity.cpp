// Copies the input.
#include "tricks.h"

extern "C" void run(const wf_call* call) { copy(output(call), input(call), bytes(call)); }
