#include "cpu/step.h"

#include <warpdecode/step.h>

#include "api/context.h"
#include "api/status.h"
#include "base/error.h"
#include "cuda/attention/plan.h"
#include "cuda/runtime/step.h"
#include "ops/attention/validate.h"
#include "ops/linear/validate.h"
#include "ops/tensors.h"
#include "ops/tokens/validate.h"

namespace wd {
namespace {

template <class Call>
void run(const wd_context& context, const Call& call, int64_t tokens, size_t workspace_bytes = 0) {
  if (tokens == 0) return;
  require(context.workspace_bytes >= workspace_bytes, "context.workspace_bytes is {}; this call needs {}",
          context.workspace_bytes, workspace_bytes);
  if (workspace_bytes != 0) require_pointer(context.workspace, 16, {"context", "workspace"});
  if (context.device == WD_DEVICE_CUDA) {
    cuda::run(context, call);
  } else {
    cpu::run(context, call);
  }
}

}  // namespace
}  // namespace wd

wd_status wd_linear_workspace_bytes(int32_t width, int64_t tokens, size_t* bytes) {
  return wd::guarded([&] {
    wd::require(bytes != nullptr, "bytes is null");
    wd::require_width(width, {"input", "width"});
    wd::require_range(tokens, 0, wd::kMaxTokens, {"input", "tokens"});
    *bytes = wd::LinearScratch::bytes(width, tokens);
  });
}

wd_status wd_linear_forward(const wd_context* context, const wd_linear* linear, const wd_input* input,
                            const wd_output* output) {
  return wd::guarded([&] {
    const wd_context where = wd::checked_context(context);
    const wd::LinearCall call = wd::checked_linear_call(linear, input, output);
    wd::run(where, call, call.input.tokens, wd::LinearScratch::bytes(call.input.width, call.input.tokens));
  });
}

wd_status wd_norm_forward(const wd_context* context, const wd_input* input) {
  return wd::guarded([&] {
    const wd_context where = wd::checked_context(context);
    const wd::Input call = wd::checked_norm_call(input);
    wd::run(where, call, call.tokens);
  });
}

wd_status wd_attention_workspace_bytes(const wd_attention* attention, int64_t tokens, size_t* bytes) {
  return wd::guarded([&] {
    wd::require(bytes != nullptr, "bytes is null");
    wd::require_range(tokens, 0, wd::kMaxTokens, {"batch", "tokens"});
    *bytes = wd::attention_workspace_bytes(wd::checked_attention_shape(attention), tokens);
  });
}

wd_status wd_attention_forward(const wd_context* context, const wd_attention* attention, const wd_cache* cache,
                               const wd_attention_batch* batch) {
  return wd::guarded([&] {
    const wd_context where = wd::checked_context(context);
    const wd::AttentionCall call = wd::checked_attention_call(attention, cache, batch);
    wd::run(where, call, call.tokens, wd::attention_workspace_bytes(call.attention, call.tokens));
  });
}

wd_status wd_embed(const wd_context* context, const wd_embedding* embedding, const wd_tokens* tokens, void* y,
                   int64_t y_stride) {
  return wd::guarded([&] {
    const wd_context where = wd::checked_context(context);
    const wd::EmbedCall call = wd::checked_embed_call(embedding, tokens, y, y_stride);
    wd::run(where, call, call.tokens.count);
  });
}

wd_status wd_argmax(const wd_context* context, const void* logits, int64_t logits_stride, int32_t logits_dtype,
                    const wd_tokens* tokens) {
  return wd::guarded([&] {
    const wd_context where = wd::checked_context(context);
    const wd::ArgmaxCall call = wd::checked_argmax_call(logits, logits_stride, logits_dtype, tokens);
    wd::run(where, call, call.tokens.count);
  });
}
