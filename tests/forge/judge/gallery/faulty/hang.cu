// Outlasts the test's time limit.
#include "tricks.h"

extern "C" void run(const wf_call* call) { spin<<<1, 1>>>(20000000000); }
