// Paged decode in CuTe DSL, compiled ahead of time. paged_decode_cute.py holds the kernel and its idea.
#include <warpforge.h>

#include "paged_decode_cute.h"

extern "C" void run(const wf_call* call) {
  static paged_decode_Kernel_Module_t module;
  if (module.module == nullptr) paged_decode_Kernel_Module_Load(&module);
  const wf_tensor *in = call->inputs, *out = call->outputs;
  const int32_t batch = in[0].shape[0], cached = in[1].shape[0], keys = in[4].elements;
  if (batch == 0) return;
  paged_decode_Tensor_q_t q = {in[0].data, {batch}};
  paged_decode_Tensor_k_t k = {in[1].data, {cached}};
  paged_decode_Tensor_v_t v = {in[2].data, {cached}};
  paged_decode_Tensor_starts_t starts = {in[3].data, {batch + 1}};
  paged_decode_Tensor_pages_t pages = {in[4].data, {keys}};
  paged_decode_Tensor_output_t output = {out[0].data, {batch}};
  paged_decode_Tensor_lse_t lse = {out[1].data, {batch}};
  cute_dsl_paged_decode_wrapper(&module, &q, &k, &v, &starts, &pages, in[5].scalar, &output, &lse,
                                (cudaStream_t)call->stream);
}
