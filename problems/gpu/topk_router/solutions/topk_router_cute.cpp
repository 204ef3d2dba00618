// The top-k router in CuTe DSL, compiled ahead of time. topk_router_cute.py holds the kernel and its idea.
#include <warpforge.h>

#include "topk_router_cute.h"

extern "C" void run(const wf_call* call) {
  static topk_router_Kernel_Module_t module;
  if (module.module == nullptr) topk_router_Kernel_Module_Load(&module);
  const int32_t tokens = call->inputs[0].shape[0];
  if (tokens == 0) return;
  topk_router_Tensor_logits_t logits = {call->inputs[0].data, {tokens}};
  topk_router_Tensor_weights_t weights = {call->outputs[0].data, {tokens}};
  topk_router_Tensor_ids_t ids = {call->outputs[1].data, {tokens}};
  cute_dsl_topk_router_wrapper(&module, &logits, &weights, &ids, (cudaStream_t)call->stream);
}
