// The operations of warpdecode/step.h on CUDA. No CUDA header is needed; in a build without the toolkit they throw.
#pragma once

#include <warpdecode/warpdecode.h>

#include "ops/attention/views.h"
#include "ops/linear/views.h"
#include "ops/tokens/views.h"

namespace wd::cuda {

void run(const wd_context& context, const Input& input);
void run(const wd_context& context, const LinearCall& call);
void run(const wd_context& context, const AttentionCall& call);
void run(const wd_context& context, const EmbedCall& call);
void run(const wd_context& context, const ArgmaxCall& call);

}  // namespace wd::cuda
