// From the public structs to checked views. Each function throws an Error that names the field at fault.
#pragma once

#include <warpdecode/step.h>

#include "ops/tokens/views.h"

namespace wd {

EmbedCall checked_embed_call(const wd_embedding* embedding, const wd_tokens* tokens, void* y, int64_t y_stride);
ArgmaxCall checked_argmax_call(const void* logits, int64_t stride, int32_t dtype, const wd_tokens* tokens);

}  // namespace wd
