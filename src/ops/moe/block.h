// A whole MoE block as a sequence of steps, a chunk of tokens at a time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "ops/moe/backend.h"
#include "ops/moe/views.h"

namespace wd {

// A decode chunk, which every back end and design takes at once.
constexpr int kMaxChunkTokens = 64;
constexpr int kMaxChunkPairs = 1024;
constexpr int decode_chunk_tokens(int top_k) { return std::min(kMaxChunkTokens, kMaxChunkPairs / top_k); }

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

// What a chunk's steps hand to each other. It comes first in the workspace.
struct BlockScratch {
  Rows x, logits, ids, routing_weights, shared_gate, shared_y;

  static BlockScratch of(const Block& block, int tokens, int top_k, Workspace& workspace);
};

// A step with sizes and weights, but no other tensor: enough to plan it.
ExpertsStep step_of(const Experts& experts, int tokens, int top_k);

inline Rows take_neurons(const ExpertsStep& step, Workspace& workspace) {
  return workspace.take(step.pairs(), step.experts.intermediate, WD_BF16);
}

// What a back end tells of its plan for a call.
struct PlanSummary {
  const char* name;
  const char* shared_name;
  const char* unmet;
  int chunk_tokens;
  size_t workspace_bytes;
};

void run_block(Backend& backend, const Block& block, const Batch& batch, int chunk_tokens, void* workspace);

}  // namespace wd
