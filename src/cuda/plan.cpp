#include "cuda/plan.h"

#include <algorithm>

#include "cuda/router/split.h"

namespace wd {
namespace {

constexpr int kMostLargeChunkTokens = 8192;
constexpr size_t kMostLargeChunkBytes = size_t{960} << 20;

// The router, the shared expert and the routed ones each follow the block's own tensors, with room of their own.
// experts_bytes(step, set) is that of one set of experts.
template <class ExpertsBytes>
size_t chunk_bytes(const Block& block, int tokens, int top_k, const ExpertsBytes& experts_bytes) {
  Workspace workspace;
  BlockScratch::of(block, tokens, top_k, workspace);
  if (block.router) RouterSplit::take_partial_sums(tokens, block.router->experts, workspace);
  size_t bytes = workspace.bytes();
  if (block.shared) bytes += experts_bytes(step_of(*block.shared, tokens, 1), ExpertSet::kShared);
  if (block.experts) bytes += experts_bytes(step_of(*block.experts, tokens, top_k), ExpertSet::kRouted);
  return bytes;
}

size_t large_chunk_bytes(const Block& block, int tokens, int top_k, Design design) {
  return chunk_bytes(block, tokens, top_k,
                     [&](const ExpertsStep& step, ExpertSet) { return scratch_bytes(design, step); });
}

// The most tokens, of those given, that the ring or grouped design takes in that many bytes. A decode chunk always
// fits.
int largest_chunk(const Block& block, int64_t tokens, int top_k, Design design, size_t bytes) {
  const auto fits = [&](int count) { return large_chunk_bytes(block, count, top_k, design) <= bytes; };
  const int limit =
      design == Design::kRing && block.experts ? most_ring_tokens(*block.experts, top_k) : kMostLargeChunkTokens;
  int fewest = static_cast<int>(std::min<int64_t>(tokens, decode_chunk_tokens(top_k)));
  int most = static_cast<int>(std::min<int64_t>(tokens, limit));
  while (fewest < most) {
    const int middle = most - (most - fewest) / 2;
    fits(middle) ? fewest = middle : most = middle - 1;
  }
  return most;
}

ChunkPlan plan_chunk(const BlockCall& call, int tokens, std::optional<Design> design, const GpuFacts& gpu) {
  const auto plan = [&](const std::optional<Experts>& experts, int top_k) -> std::optional<ExpertsPlan> {
    if (!experts) return std::nullopt;
    const ExpertsStep step = step_of(*experts, tokens, top_k);
    Wishes wishes = call.wishes_for(step);
    if (design == Design::kGrouped) wishes.kernel = WD_KERNEL_GROUPED;
    if (design == Design::kRing) wishes.tuning.ring = 1;
    return plan_experts(step, gpu, wishes);
  };
  return {tokens, plan(call.block.experts, call.top_k), plan(call.block.shared, 1)};
}

// A large batch has one design in all of its chunks, so its bits do not depend on how the workspace cuts it.
std::optional<Design> design_if_large(const BlockCall& call, const GpuFacts& gpu) {
  if (call.tokens <= decode_chunk_tokens(call.top_k)) return std::nullopt;
  const Wishes wishes =
      call.block.experts ? call.wishes_for(step_of(*call.block.experts, kMostLargeChunkTokens, call.top_k)) : Wishes{};
  return design_for_large_batch(call.block, call.tokens, call.top_k, gpu, wishes);
}

}  // namespace

CallPlan plan_call(const BlockCall& call, const GpuFacts& gpu) {
  const std::optional<Design> large = design_if_large(call, gpu);
  int64_t tokens = std::min<int64_t>(call.tokens, decode_chunk_tokens(call.top_k));
  if (large) {
    // Every chunk reads the experts again, so there are as few as fit, and none is left tiny.
    const size_t room = std::min(call.workspace_bytes, kMostLargeChunkBytes);
    const int most = largest_chunk(call.block, call.tokens, call.top_k, *large, room);
    tokens = ceil_div(call.tokens, ceil_div<int64_t>(call.tokens, most));
  }
  CallPlan plan{
      .chunk = plan_chunk(call, static_cast<int>(tokens), large, gpu), .last_chunk = {}, .workspace_bytes = 0};
  if (const int64_t rest = call.tokens % tokens; rest != 0)
    plan.last_chunk = plan_chunk(call, static_cast<int>(rest), large, gpu);

  const auto experts_bytes = [&](const ExpertsStep& step, ExpertSet set) {
    const auto bytes_in = [&](const ChunkPlan& chunk) { return scratch_bytes(chunk.of(set).design(), step); };
    return std::max(bytes_in(plan.chunk), plan.last_chunk ? bytes_in(*plan.last_chunk) : 0);
  };
  plan.workspace_bytes = chunk_bytes(call.block, plan.chunk.tokens, call.top_k, experts_bytes);
  return plan;
}

size_t most_workspace_bytes(const Block& block, int64_t tokens, int top_k) {
  const auto any_design = [](const ExpertsStep& step, ExpertSet) {
    return std::max(scratch_bytes(Design::kRing, step), scratch_bytes(Design::kGrouped, step));
  };
  const auto decode_tokens = static_cast<int>(std::min<int64_t>(tokens, decode_chunk_tokens(top_k)));
  const auto largest = [&](Design design) {
    return large_chunk_bytes(block, largest_chunk(block, tokens, top_k, design, kMostLargeChunkBytes), top_k, design);
  };
  return std::max(
      {chunk_bytes(block, decode_tokens, top_k, any_design), largest(Design::kRing), largest(Design::kGrouped)});
}

}  // namespace wd
