#include <warpdecode/warpdecode.h>

#include "api/context.h"
#include "api/status.h"
#include "api/tuning.h"
#include "base/error.h"
#include "cpu/backend.h"
#include "cuda/plan.h"
#include "cuda/runtime/device.h"
#include "ops/moe/validate.h"

namespace wd {
namespace {

void check_workspace_bytes(size_t bytes, const Block& block, int64_t tokens, int top_k) {
  const size_t least = most_workspace_bytes(block, std::min<int64_t>(tokens, decode_chunk_tokens(top_k)), top_k);
  require(bytes >= least, "context.workspace_bytes is {}; this call needs {}", bytes, least);
}

PlanSummary plan(wd_context context, const Block& block, int64_t tokens, int32_t top_k) {
  check_batch_shape(tokens, top_k);
  require(tokens > 0, "tokens is 0, so there is nothing to plan");
  if (context.workspace_bytes == 0) context.workspace_bytes = most_workspace_bytes(block, tokens, top_k);
  check_workspace_bytes(context.workspace_bytes, block, tokens, top_k);
  if (context.device == WD_DEVICE_CUDA) require_tuning_table();
  return (context.device == WD_DEVICE_CUDA ? cuda::plan_block : cpu::plan_block)(context, block, tokens, top_k);
}

void forward(const wd_context* given_context, const wd_block* given_block, const wd_batch* given_batch) {
  const wd_context context = checked_context(given_context);
  const Block block = checked_block(given_block);
  const Batch batch = checked_batch(given_batch, block);
  if (batch.tokens == 0) return;
  check_workspace_bytes(context.workspace_bytes, block, batch.tokens, batch.top_k);
  require_pointer(context.workspace, 16, {"context", "workspace"});
  if (context.device == WD_DEVICE_CUDA) require_tuning_table();
  (context.device == WD_DEVICE_CUDA ? cuda::run_block : cpu::run_block)(context, block, batch);
}

wd_block block_of(const wd_router* router, const wd_experts* experts) {
  wd_block block{};
  block.size = sizeof block;
  block.router = router;
  block.experts = experts;
  return block;
}

}  // namespace
}  // namespace wd

wd_status wd_workspace_bytes(const wd_block* block, int64_t tokens, int32_t top_k, size_t* bytes) {
  return wd::guarded([&] {
    wd::require(bytes != nullptr, "bytes is null");
    wd::check_batch_shape(tokens, top_k);
    *bytes = wd::most_workspace_bytes(wd::checked_block_shape(block), tokens, top_k);
  });
}

wd_status wd_plan_block(const wd_context* context, const wd_block* block, int64_t tokens, int32_t top_k,
                        wd_plan* plan) {
  return wd::guarded([&] {
    const wd::PlanSummary found = wd::plan(wd::checked_context(context), wd::checked_block(block), tokens, top_k);
    wd::write_sized(
        plan, {sizeof *plan, found.name, found.shared_name, found.unmet, found.chunk_tokens, found.workspace_bytes},
        "plan");
  });
}

wd_status wd_experts_forward(const wd_context* context, const wd_experts* experts, const wd_batch* batch) {
  const wd_block block = wd::block_of(nullptr, experts);
  return wd_block_forward(context, &block, batch);
}

wd_status wd_route(const wd_context* context, const wd_router* router, const wd_batch* batch) {
  return wd::guarded([&] {
    wd::require(router != nullptr, "router is null");
    const wd_block block = wd::block_of(router, nullptr);
    wd::forward(context, &block, batch);
  });
}

wd_status wd_block_forward(const wd_context* context, const wd_block* block, const wd_batch* batch) {
  return wd::guarded([&] {
    wd::require(wd::read_sized(block, "block").experts != nullptr, "experts is null");
    wd::forward(context, block, batch);
  });
}
