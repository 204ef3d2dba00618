// Prefill in CuTe DSL, compiled ahead of time. paged_prefill_public_cute.py holds the kernel and its idea.
#include <warpforge.h>

#include "paged_prefill_public_cute.h"

extern "C" void run(const wf_call* call) {
  static prefill_Kernel_Module_t module;
  if (module.module == nullptr) prefill_Kernel_Module_Load(&module);
  const wf_tensor *in = call->inputs, *out = call->outputs;
  const int32_t tokens = in[0].shape[0], cached = in[1].shape[0], offsets = in[3].elements, keys = in[5].elements;
  if (tokens == 0) return;
  prefill_Tensor_q_t q = {in[0].data, {tokens}};
  prefill_Tensor_k_t k = {in[1].data, {cached}};
  prefill_Tensor_v_t v = {in[2].data, {cached}};
  prefill_Tensor_q_starts_t q_starts = {in[3].data, {offsets}};
  prefill_Tensor_kv_starts_t kv_starts = {in[4].data, {offsets}};
  prefill_Tensor_pages_t pages = {in[5].data, {keys}};
  prefill_Tensor_output_t output = {out[0].data, {tokens}};
  prefill_Tensor_lse_t lse = {out[1].data, {tokens}};
  cute_dsl_prefill_wrapper(&module, &q, &k, &v, &q_starts, &kv_starts, &pages, in[6].scalar, &output, &lse,
                           (cudaStream_t)call->stream);
}
