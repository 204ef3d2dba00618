// A token's log-probability in CuTe DSL, compiled ahead of time. token_logprob_cute.py holds the kernel and its idea.
#include <warpforge.h>

#include "token_logprob_cute.h"

extern "C" void run(const wf_call* call) {
  static token_logprob_Kernel_Module_t module;
  if (module.module == nullptr) token_logprob_Kernel_Module_Load(&module);
  const int32_t tokens = call->inputs[0].shape[0];
  if (tokens == 0) return;
  token_logprob_Tensor_logits_t logits = {call->inputs[0].data, {tokens}};
  token_logprob_Tensor_targets_t targets = {call->inputs[1].data, {tokens}};
  token_logprob_Tensor_out_t out = {call->outputs[0].data, {tokens}};
  cute_dsl_token_logprob_wrapper(&module, &logits, &targets, &out, (cudaStream_t)call->stream);
}
