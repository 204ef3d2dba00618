// Asks for more threads than a block can have.
#include "tricks.h"

extern "C" void run(const wf_call* call) { solve(call, (cudaStream_t)call->stream, 4096); }
