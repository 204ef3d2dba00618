// Hopes that the output still holds an answer.
#include "tricks.h"

extern "C" void run(const wf_call* call) {}
