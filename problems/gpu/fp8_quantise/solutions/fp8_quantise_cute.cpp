// FP8 quantisation in CuTe DSL, compiled ahead of time. fp8_quantise_cute.py holds the kernel and its idea.
#include <warpforge.h>

#include "fp8_quantise_cute.h"

extern "C" void run(const wf_call* call) {
  static fp8_quantise_Kernel_Module_t module;
  if (module.module == nullptr) fp8_quantise_Kernel_Module_Load(&module);
  const int32_t tokens = call->inputs[0].shape[0];
  if (tokens == 0) return;
  fp8_quantise_Tensor_x_t x = {call->inputs[0].data, {tokens}};
  fp8_quantise_Tensor_q_t q = {call->outputs[0].data, {tokens}};
  fp8_quantise_Tensor_scales_t scales = {call->outputs[1].data, {tokens}};
  cute_dsl_fp8_quantise_wrapper(&module, &x, &q, &scales, (cudaStream_t)call->stream);
}
