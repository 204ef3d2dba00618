// SwiGLU in CuTe DSL, compiled ahead of time. swiglu_cute.py holds the kernel and its idea.
#include <warpforge.h>

#include "swiglu_cute.h"

extern "C" void run(const wf_call* call) {
  constexpr int kBlockElements = 128 * 8;
  static swiglu_Kernel_Module_t module;
  if (module.module == nullptr) swiglu_Kernel_Module_Load(&module);
  const int32_t blocks = call->outputs[0].elements / kBlockElements;
  if (blocks == 0) return;
  swiglu_Tensor_gate_t gate = {call->inputs[0].data, {blocks}};
  swiglu_Tensor_up_t up = {call->inputs[1].data, {blocks}};
  swiglu_Tensor_y_t y = {call->outputs[0].data, {blocks}};
  cute_dsl_swiglu_wrapper(&module, &gate, &up, &y);
}
