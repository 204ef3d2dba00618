// The residual add and RMSNorm in CuTe DSL, compiled ahead of time. add_rmsnorm_cute.py holds the kernel and its idea.
#include <warpforge.h>

#include "add_rmsnorm_cute.h"

extern "C" void run(const wf_call* call) {
  static add_rmsnorm_Kernel_Module_t module;
  if (module.module == nullptr) add_rmsnorm_Kernel_Module_Load(&module);
  const int32_t tokens = call->inputs[0].shape[0];
  if (tokens == 0) return;
  add_rmsnorm_Tensor_x_t x = {call->inputs[0].data, {tokens}};
  add_rmsnorm_Tensor_residual_t residual = {call->inputs[1].data, {tokens}};
  add_rmsnorm_Tensor_weight_t weight = {call->inputs[2].data};
  add_rmsnorm_Tensor_y_t y = {call->outputs[0].data, {tokens}};
  add_rmsnorm_Tensor_total_t total = {call->outputs[1].data, {tokens}};
  cute_dsl_add_rmsnorm_wrapper(&module, &x, &residual, &weight, call->inputs[3].scalar, &y, &total,
                               (cudaStream_t)call->stream);
}
