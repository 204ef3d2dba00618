// Leaves every launch parameter to the library's planner. On an H100, the search of templates/settings.cu found no
// setting that is 1% faster, so this is the same as the baseline.
#include "layer.h"

extern "C" void run(const wf_call* call) { run_layer(call, {}); }
