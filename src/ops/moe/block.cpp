#include "ops/moe/block.h"

#include <algorithm>

namespace wd {
namespace {

constexpr int64_t kVectorBytes = 16;

struct Chunk {
  int tokens;
  Rows x, logits, ids, routing_weights, y;
};

std::optional<LinearStep> gate_step(const Block& block, const BlockScratch& scratch, const Chunk& chunk) {
  if (!block.shared || block.shared_gate.data == nullptr) return std::nullopt;
  return LinearStep{.tokens = chunk.tokens,
                    .outputs = 1,
                    .hidden = block.shared->hidden,
                    .x = chunk.x,
                    .weights = block.shared_gate,
                    .bias = nullptr,
                    .rounding = WD_F32,
                    .apply_sigmoid = true,
                    .out = scratch.shared_gate};
}

// Works out what the batch does not bring of the routing, and the shared expert's gate.
void route(Backend& backend, const Block& block, int top_k, const BlockScratch& scratch, Chunk& chunk,
           Workspace& workspace) {
  const std::optional<LinearStep> gate = gate_step(block, scratch, chunk);
  if (block.router) {
    const Router& router = *block.router;
    if (chunk.ids.data == nullptr) chunk.ids = scratch.ids;
    if (chunk.routing_weights.data == nullptr) chunk.routing_weights = scratch.routing_weights;
    const Rows logits = chunk.logits.data != nullptr ? chunk.logits : scratch.logits;
    const SelectStep choice{router, chunk.tokens, top_k, logits, chunk.ids, chunk.routing_weights};
    if (chunk.logits.data == nullptr) {
      backend.route({.logits = {.tokens = chunk.tokens,
                                .outputs = router.experts,
                                .hidden = router.hidden,
                                .x = chunk.x,
                                .weights = router.weights,
                                .bias = router.logit_bias,
                                .rounding = router.logit_dtype,
                                .apply_sigmoid = false,
                                .out = logits},
                     .choice = choice,
                     .gate = gate},
                    workspace);
      return;
    }
    backend.select(choice);
  }
  if (gate) backend.linear(*gate);
}

Rows as_aligned_bf16(Backend& backend, const Chunk& chunk, int hidden, const Rows& spare) {
  const bool aligned = reinterpret_cast<uintptr_t>(chunk.x.data) % kVectorBytes == 0 &&
                       (chunk.tokens == 1 || chunk.x.stride % kVectorBytes == 0);
  if (aligned && chunk.x.dtype == WD_BF16) return chunk.x;
  backend.convert({chunk.tokens, hidden, chunk.x, spare});
  return spare;
}

}  // namespace

int Block::hidden() const { return experts ? experts->hidden : router.value_or(Router{}).hidden; }

BlockScratch BlockScratch::of(const Block& block, int tokens, int top_k, Workspace& workspace) {
  BlockScratch scratch{};
  if (block.experts) scratch.x = workspace.take(tokens, block.hidden(), WD_BF16);
  if (block.router) {
    scratch.logits = workspace.take(tokens, block.router->experts, WD_F32);
    scratch.ids = workspace.take(tokens, top_k, WD_I32);
    scratch.routing_weights = workspace.take(tokens, top_k, WD_F32);
  }
  if (block.shared) {
    scratch.shared_gate = workspace.take(tokens, 1, WD_F32);
    scratch.shared_y = workspace.take(tokens, block.hidden(), WD_F32);  // so that the block's output is rounded once
  }
  return scratch;
}

ExpertsStep step_of(const Experts& experts, int tokens, int top_k) {
  ExpertsStep step{};
  step.experts = experts;
  step.tokens = tokens;
  step.top_k = top_k;
  return step;
}

void run_block(Backend& backend, const Block& block, const Batch& batch, int chunk_tokens, void* workspace) {
  for (int64_t first = 0; first < batch.tokens; first += chunk_tokens) {
    Chunk chunk{.tokens = static_cast<int>(std::min<int64_t>(batch.tokens - first, chunk_tokens)),
                .x = batch.x.from(first),
                .logits = batch.logits.from(first),
                .ids = batch.ids.from(first),
                .routing_weights = batch.routing_weights.from(first),
                .y = batch.y.from(first)};
    Workspace rest(workspace);
    const BlockScratch scratch = BlockScratch::of(block, chunk_tokens, batch.top_k, rest);
    route(backend, block, batch.top_k, scratch, chunk, rest);
    if (!block.experts) continue;

    ExpertsStep routed = step_of(*block.experts, chunk.tokens, batch.top_k);
    routed.x = as_aligned_bf16(backend, chunk, block.hidden(), scratch.x);
    routed.ids = chunk.ids;
    routed.routing_weights = chunk.routing_weights;
    routed.addend = scratch.shared_y;
    routed.y = chunk.y;
    std::optional<ExpertsStep> shared;
    if (block.shared) {
      shared = step_of(*block.shared, chunk.tokens, 1);
      shared->x = routed.x;
      if (block.shared_gate.data != nullptr) shared->routing_weights = scratch.shared_gate;
      shared->y = scratch.shared_y;
    }
    backend.experts(routed, shared, rest);
  }
}

}  // namespace wd
