#include "ops/moe/block.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/experts/ring/plan.h"
#include "cuda/router/split.h"

namespace wd {
namespace {

constexpr int64_t kVectorBytes = 16;
constexpr int64_t kTensorAlignment = 256;

int chunk_tokens(int64_t tokens, int top_k) {
  return static_cast<int>(std::min<int64_t>({tokens, kMaxChunkTokens, kMaxChunkPairs / top_k}));
}

// Smaller workspaces leave out what only the fastest GPU kernels need. Each is a size that a release has asked for.
enum class Room { kFull, kNoCounter, kLean };

// The workspace, cut into tensors. With a null base it only counts bytes.
struct Scratch {
  size_t bytes = 0;
  Rows logits{}, partial_sums{}, ids{}, routing_weights{};
  Rows x{}, neurons{}, pair_outputs{}, counter{}, shared_gate{}, shared_neurons{}, shared_y{};

  Scratch(const Block& block, int64_t tokens, int top_k, Room room, void* base) {
    const bool full = room != Room::kLean;
    const auto take = [&](int64_t rows, int64_t columns, wd_dtype dtype) {
      const int64_t stride = round_up(columns * dtype_bytes(dtype), kVectorBytes);
      const Rows tensor{base == nullptr ? nullptr : static_cast<uint8_t*>(base) + bytes, stride, dtype};
      bytes += static_cast<size_t>(round_up<int64_t>(rows * stride, kTensorAlignment));
      return tensor;
    };
    if (block.experts) {
      neurons = take(tokens * top_k, block.experts->intermediate, WD_BF16);
      if (full && block.hidden() <= kWidestRingLayer) pair_outputs = take(tokens * top_k, block.hidden(), WD_F32);
      if (room == Room::kFull) counter = take(std::min<int64_t>(tokens, 1), 1, WD_I32);
      x = take(tokens, block.hidden(), WD_BF16);
    }
    if (block.router) {
      logits = take(tokens, block.router->experts, WD_F32);
      if (full) partial_sums = take(tokens, RouterSplit::most_token_sums(block.router->experts), WD_F32);
      ids = take(tokens, top_k, WD_I32);
      routing_weights = take(tokens, top_k, WD_F32);
    }
    if (block.shared) {
      shared_gate = take(tokens, 1, WD_F32);
      shared_neurons = take(tokens, block.shared->intermediate, WD_BF16);
      shared_y = take(tokens, block.hidden(), WD_F32);
    }
  }
};

size_t bytes_for(const Block& block, int64_t tokens, int top_k, Room room) {
  return Scratch(block, chunk_tokens(tokens, top_k), top_k, room, nullptr).bytes;
}

Room room_in(const Block& block, const Batch& batch, size_t bytes) {
  for (const Room room : {Room::kFull, Room::kNoCounter}) {
    if (bytes >= bytes_for(block, batch.tokens, batch.top_k, room)) return room;
  }
  return Room::kLean;
}

struct Chunk {
  int tokens;
  Rows x, logits, ids, routing_weights, y;
};

std::optional<LinearStep> gate_step(const Block& block, const Scratch& scratch, const Chunk& chunk) {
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
void route(Backend& backend, const Block& block, int top_k, const Scratch& scratch, Chunk& chunk) {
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
                     .gate = gate,
                     .partial_sums = scratch.partial_sums});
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

// Leaves the result in FP32, so that the block's output is rounded once.
void run_shared(Backend& backend, const Experts& shared, const Rows& gate, const Scratch& scratch, const Chunk& chunk,
                const Rows& x) {
  backend.experts({.experts = shared,
                   .tokens = chunk.tokens,
                   .top_k = 1,
                   .x = x,
                   .ids = {},
                   .routing_weights = gate.data != nullptr ? scratch.shared_gate : Rows{},
                   .neurons = scratch.shared_neurons,
                   .pair_outputs = scratch.pair_outputs,
                   .spare_x = scratch.shared_y,
                   .counter = scratch.counter.row<uint32_t>(0),
                   .addend = {},
                   .y = scratch.shared_y});
}

}  // namespace

int Block::hidden() const { return experts ? experts->hidden : router.value_or(Router{}).hidden; }

size_t workspace_bytes(const Block& block, int64_t tokens, int top_k) {
  return bytes_for(block, tokens, top_k, Room::kFull);
}

void check_workspace_bytes(const Block& block, const Batch& batch, size_t bytes) {
  const size_t full = workspace_bytes(block, batch.tokens, batch.top_k);
  if (bytes >= full) return;
  // Programs that fixed a size for an earlier release still run. A near miss is a slip, not worth slower kernels.
  const size_t lean = bytes_for(block, batch.tokens, batch.top_k, Room::kLean);
  require(bytes >= lean && bytes + kTensorAlignment <= full, "context.workspace_bytes is {}; this call needs {}", bytes,
          full);
}

void run_block(Backend& backend, const Block& block, const Batch& batch, void* workspace, size_t bytes) {
  const int stride = chunk_tokens(batch.tokens, batch.top_k);
  const Scratch scratch(block, stride, batch.top_k, room_in(block, batch, bytes), workspace);
  for (int64_t first = 0; first < batch.tokens; first += stride) {
    Chunk chunk{.tokens = chunk_tokens(batch.tokens - first, batch.top_k),
                .x = batch.x.from(first),
                .logits = batch.logits.from(first),
                .ids = batch.ids.from(first),
                .routing_weights = batch.routing_weights.from(first),
                .y = batch.y.from(first)};
    route(backend, block, batch.top_k, scratch, chunk);
    if (!block.experts) continue;
    const Rows x = as_aligned_bf16(backend, chunk, block.hidden(), scratch.x);
    if (block.shared) run_shared(backend, *block.shared, block.shared_gate, scratch, chunk, x);
    backend.experts({.experts = *block.experts,
                     .tokens = chunk.tokens,
                     .top_k = batch.top_k,
                     .x = x,
                     .ids = chunk.ids,
                     .routing_weights = chunk.routing_weights,
                     .neurons = scratch.neurons,
                     .pair_outputs = scratch.pair_outputs,
                     .spare_x = scratch.x,
                     .counter = scratch.counter.row<uint32_t>(0),
                     .addend = scratch.shared_y,
                     .y = chunk.y});
  }
}

}  // namespace wd
