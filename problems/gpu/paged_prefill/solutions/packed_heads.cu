// Paged causal prefill. packed_heads.cuh holds the kernel and its idea, since paged_prefill_public uses it too.
#include "packed_heads.cuh"

extern "C" void run(const wf_call* call) { packed_heads::run(call); }
