// warpdecode as a user calls it, with no launch parameter set. The speed-up is then what tuning adds.
#include "layer.h"

extern "C" void run(const wf_call* call) { run_layer(call, {}); }
