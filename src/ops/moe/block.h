// A whole MoE block as a sequence of steps, a chunk of tokens at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "ops/moe/backend.h"
#include "ops/moe/views.h"

namespace wd {

constexpr int kMaxChunkTokens = 64;
constexpr int kMaxChunkPairs = 1024;

struct Block {
  std::optional<Router> router;
  std::optional<Experts> experts;  // absent when only routing
  std::optional<Experts> shared;
  Rows shared_gate{};

  [[nodiscard]] int hidden() const;
};

// What messages call the two sets of experts.
struct ExpertsNames {
  const char* self;
  const char* gate;
  const char* up;
  const char* down;
};
constexpr ExpertsNames kRoutedNames{"experts", "experts.gate", "experts.up", "experts.down"};
constexpr ExpertsNames kSharedNames{"shared", "shared.gate", "shared.up", "shared.down"};

struct Batch {
  int64_t tokens;
  int top_k;
  Rows x;
  Rows logits;
  Rows ids;
  Rows routing_weights;
  Rows y;
};

size_t workspace_bytes(const Block& block, int64_t tokens, int top_k);

// Throws unless the batch can run in that many bytes. With fewer than workspace_bytes(), its steps have no
// `counter`, and may lack `pair_outputs` and `partial_sums`.
void check_workspace_bytes(const Block& block, const Batch& batch, size_t bytes);

// `bytes` has passed that check.
void run_block(Backend& backend, const Block& block, const Batch& batch, void* workspace, size_t bytes);

}  // namespace wd
