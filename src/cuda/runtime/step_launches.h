// The kernels behind warpdecode/step.h.
#pragma once

#include "cuda/attention/plan.h"
#include "cuda/runtime/launcher.h"
#include "ops/linear/views.h"
#include "ops/tokens/views.h"

namespace wd::cuda {

// Leaves the gained sums and the factors in the scratch, if there is one.
void launch_norm(Launcher& launcher, const Input& input, const LinearScratch& scratch, bool read_early);

// Both are for a call of up to LinearScratch::kChunkTokens tokens; the first for one that is_like_logits().
void launch_logits(Launcher& launcher, const LinearCall& call);
void launch_projection(Launcher& launcher, const LinearCall& call, const LinearScratch& scratch);

void launch_attention(Launcher& launcher, const AttentionCall& call, const AttentionPlan& plan, void* workspace);
void launch_embed(Launcher& launcher, const EmbedCall& call);
void launch_argmax(Launcher& launcher, const ArgmaxCall& call);

}  // namespace wd::cuda
