#include <warpdecode/warpdecode.h>

#include "api/context.h"
#include "api/status.h"
#include "api/tuning.h"
#include "base/error.h"
#include "cpu/backend.h"
#include "cuda/runtime/device.h"
#include "ops/moe/validate.h"

namespace wd {
namespace {

void forward(const wd_context* given_context, const wd_block* given_block, const wd_batch* given_batch) {
  const wd_context context = checked_context(given_context);
  const Block block = checked_block(given_block);
  const Batch batch = checked_batch(given_batch, block);
  if (batch.tokens == 0) return;
  check_workspace_bytes(block, batch, context.workspace_bytes);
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
    *bytes = wd::workspace_bytes(wd::checked_block_shape(block), tokens, top_k);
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
