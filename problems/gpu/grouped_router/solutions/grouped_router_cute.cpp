// The grouped router in CuTe DSL, compiled ahead of time. grouped_router_cute.py holds the kernel and its idea.
#include <warpforge.h>

#include "grouped_router_cute.h"

extern "C" void run(const wf_call* call) {
  static grouped_router_Kernel_Module_t module;
  if (module.module == nullptr) grouped_router_Kernel_Module_Load(&module);
  const int32_t tokens = call->inputs[0].shape[0];
  if (tokens == 0) return;
  grouped_router_Tensor_logits_t logits = {call->inputs[0].data, {tokens}};
  grouped_router_Tensor_correction_t correction = {call->inputs[1].data};
  grouped_router_Tensor_weights_t weights = {call->outputs[0].data, {tokens}};
  grouped_router_Tensor_ids_t ids = {call->outputs[1].data, {tokens}};
  cute_dsl_grouped_router_wrapper(&module, &logits, &correction, &weights, &ids, (cudaStream_t)call->stream);
}
