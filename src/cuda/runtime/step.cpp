#include "cuda/runtime/step.h"

#include "cuda/linear/plan.h"
#include "cuda/runtime/check.h"
#include "cuda/runtime/step_launches.h"
#include "ops/linear/validate.h"

namespace wd::cuda {
namespace {

void check_pointers(const Input& input) {
  require_on_device(input.x.data, "input", "x");
  require_on_device(input.addend.data, "input", "addend");
  require_on_device(input.gain.data, "input", "gain");
  require_on_device(input.sum.data, "input", "sum");
  require_on_device(input.normed.data, "input", "normed");
}

void check_pointers(const AttentionCall& call) {
  require_on_device(call.attention.q_gain.data, "attention", "q_gain");
  require_on_device(call.attention.k_gain.data, "attention", "k_gain");
  require_on_device(call.attention.sinks.data, "attention", "sinks");
  require_on_device(call.cache.keys, "cache", "keys");
  require_on_device(call.cache.values, "cache", "values");
  require_on_device(call.cache.page_table.data, "cache", "page_table");
  require_on_device(call.q.data, "batch", "q");
  require_on_device(call.k.data, "batch", "k");
  require_on_device(call.v.data, "batch", "v");
  require_on_device(call.y.data, "batch", "y");
  require_on_device(call.lengths, "batch", "lengths");
  require_on_device(call.starts, "batch", "starts");
  require_on_device(call.cos.data, "batch", "cos");
  require_on_device(call.sin.data, "batch", "sin");
  require_on_device(call.positions.data, "batch", "positions");
}

}  // namespace

void run(const wd_context& context, const Input& input) {
  Launcher launcher(context);
  if (!capturing(context)) check_pointers(input);
  launch_norm(launcher, input, {}, false);
}

void run(const wd_context& context, const LinearCall& call) {
  Launcher launcher(context);
  if (!capturing(context)) {
    require_on_device(context.workspace, "context", "workspace");
    check_pointers(call.input);
    for (int i = 0; i < call.linear.count; ++i) require_on_device(call.linear.matrices[i], kMatrixNames[i]);
    require_on_device(call.output.y.data, "output", "y");
    require_on_device(call.output.residual.data, "output", "residual");
  }
  const LinearScratch scratch = LinearScratch::in(context.workspace, call.input.width);
  for_each_chunk(call, [&](const LinearCall& chunk) {
    if (is_like_logits(chunk)) {
      launch_logits(launcher, chunk);
    } else {
      launch_projection(launcher, chunk, scratch);
    }
  });
}

void run(const wd_context& context, const AttentionCall& call) {
  Launcher launcher(context);
  if (!capturing(context)) {
    require_on_device(context.workspace, "context", "workspace");
    check_pointers(call);
  }
  launch_attention(launcher, call, plan_attention(call, context.batch_invariant != 0), context.workspace);
}

void run(const wd_context& context, const EmbedCall& call) {
  Launcher launcher(context);
  if (!capturing(context)) {
    require_on_device(call.tokens.ids.data, "tokens", "ids");
    require_on_device(call.table.data, "embedding", "table");
    require_on_device(call.y.data, "wd_embed", "y");
  }
  launch_embed(launcher, call);
}

void run(const wd_context& context, const ArgmaxCall& call) {
  Launcher launcher(context);
  if (!capturing(context)) {
    require_on_device(call.tokens.ids.data, "tokens", "ids");
    require_on_device(call.logits.data, "wd_argmax", "logits");
  }
  launch_argmax(launcher, call);
}

}  // namespace wd::cuda
