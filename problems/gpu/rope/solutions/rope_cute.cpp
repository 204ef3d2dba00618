// The rotary embedding in CuTe DSL, compiled ahead of time. rope_cute.py holds the kernel and its idea.
#include <warpforge.h>

#include "rope_cute.h"

extern "C" void run(const wf_call* call) {
  static rope_Kernel_Module_t module;
  if (module.module == nullptr) rope_Kernel_Module_Load(&module);
  const int32_t tokens = call->inputs[0].shape[0];
  if (tokens == 0) return;
  rope_Tensor_q_t q = {call->inputs[0].data, {tokens}};
  rope_Tensor_k_t k = {call->inputs[1].data, {tokens}};
  rope_Tensor_positions_t positions = {call->inputs[2].data, {tokens}};
  rope_Tensor_table_t table = {call->inputs[3].data};
  rope_Tensor_q_out_t q_out = {call->outputs[0].data, {tokens}};
  rope_Tensor_k_out_t k_out = {call->outputs[1].data, {tokens}};
  cute_dsl_rope_wrapper(&module, &q, &k, &positions, &table, &q_out, &k_out, (cudaStream_t)call->stream);
}
