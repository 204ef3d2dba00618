// From the public structs to checked views. Each function throws an Error that names the field at fault.
#pragma once

#include <warpdecode/step.h>

#include "ops/attention/views.h"

namespace wd {

// Reads sizes, but no tensors: enough to size the workspace.
Attention checked_attention_shape(const wd_attention* attention);

AttentionCall checked_attention_call(const wd_attention* attention, const wd_cache* cache,
                                     const wd_attention_batch* batch);

}  // namespace wd
