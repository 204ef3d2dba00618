// The plan of a whole call: its chunks, the kernels for each, and its workspace. It is a pure function of the call and
// the device, so it is tested without a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "cuda/experts/select.h"
#include "ops/moe/block.h"

namespace wd {

struct BlockCall {
  const Block& block;
  int64_t tokens;
  int top_k;
  size_t workspace_bytes;  // at least most_workspace_bytes() for a decode chunk
  std::function<Wishes(const ExpertsStep&)> wishes_for;
};

enum class ExpertSet : uint8_t { kRouted, kShared };

struct ChunkPlan {
  int tokens = 0;
  std::optional<ExpertsPlan> routed;
  std::optional<ExpertsPlan> shared;

  [[nodiscard]] const ExpertsPlan& of(ExpertSet set) const {
    return (set == ExpertSet::kShared ? shared : routed).value();
  }
};

struct CallPlan {
  ChunkPlan chunk;
  std::optional<ChunkPlan> last_chunk;  // where that is shorter
  size_t workspace_bytes;

  [[nodiscard]] const ChunkPlan& for_tokens(int tokens) const {
    return last_chunk && last_chunk->tokens == tokens ? *last_chunk : chunk;
  }
};

CallPlan plan_call(const BlockCall& call, const GpuFacts& gpu);

// Enough for the largest chunks of any design on any device, with up to that many tokens. Reads only sizes.
size_t most_workspace_bytes(const Block& block, int64_t tokens, int top_k);

}  // namespace wd
