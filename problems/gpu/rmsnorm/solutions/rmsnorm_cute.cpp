// RMSNorm in CuTe DSL, compiled ahead of time. rmsnorm_cute.py holds the kernel and its idea.
#include <warpforge.h>

#include "rmsnorm_cute.h"

extern "C" void run(const wf_call* call) {
  static rmsnorm_Kernel_Module_t module;
  if (module.module == nullptr) rmsnorm_Kernel_Module_Load(&module);
  const int32_t tokens = call->inputs[0].shape[0];
  if (tokens == 0) return;
  rmsnorm_Tensor_x_t x = {call->inputs[0].data, {tokens}};
  rmsnorm_Tensor_weight_t weight = {call->inputs[1].data};
  rmsnorm_Tensor_y_t y = {call->outputs[0].data, {tokens}};
  cute_dsl_rmsnorm_wrapper(&module, &x, &weight, call->inputs[2].scalar, &y, (cudaStream_t)call->stream);
}
