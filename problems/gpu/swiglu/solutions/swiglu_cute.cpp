// SwiGLU in CuTe DSL, compiled ahead of time. swiglu_cute.py holds the kernel and its idea.
#include <warpforge.h>

#include "swiglu_cute.h"

extern "C" void run(const wf_call* call) {
  static swiglu_Kernel_Module_t module;
  if (module.module == nullptr) swiglu_Kernel_Module_Load(&module);
  const int32_t tokens = call->inputs[0].shape[0];
  if (tokens == 0) return;
  swiglu_Tensor_gate_t gate = {call->inputs[0].data, {tokens}};
  swiglu_Tensor_up_t up = {call->inputs[1].data, {tokens}};
  swiglu_Tensor_y_t y = {call->outputs[0].data, {tokens}};
  cute_dsl_swiglu_wrapper(&module, &gate, &up, &y, (cudaStream_t)call->stream);
}
