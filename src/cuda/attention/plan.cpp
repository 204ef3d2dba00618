#include "cuda/attention/plan.h"

#include <algorithm>

namespace wd {
namespace {

constexpr int kShortContext = 512;
constexpr int kEnoughBlocks = 96;
constexpr int kWantedBlocks = 384;        // three for each multiprocessor of a large card
constexpr int kMostPartialBlocks = 1024;  // in one launch
constexpr int kMostLaunchTokens = 65535;

int group_tiles(const Attention& attention) { return ceil_div(attention.group, kTileHeads); }

int splits_for(const Attention& attention, int64_t tokens) {
  const int64_t blocks = tokens * attention.kv_heads * group_tiles(attention);
  return static_cast<int>(std::clamp<int64_t>(kWantedBlocks / blocks, 1, kMostSplits));
}

}  // namespace

AttentionPlan plan_attention(const AttentionCall& call, bool batch_invariant) {
  const Attention& attention = call.attention;
  AttentionPlan plan{};
  plan.group_tiles = group_tiles(attention);
  // Where the batch alone fills the card, a short context is not worth a second launch.
  const bool fills_card = !batch_invariant && call.tokens * attention.kv_heads * plan.group_tiles >= kEnoughBlocks;
  plan.least_split_keys = fills_card ? kShortContext : kRoundKeys;
  const int most_keys = std::min(call.cache.slots.divisor, attention.window);
  plan.splits =
      std::min(splits_for(attention, batch_invariant ? 1 : call.tokens), ceil_div(most_keys, plan.least_split_keys));
  plan.chunk_tokens =
      plan.splits == 1 ? kMostLaunchTokens : kMostPartialBlocks / (attention.kv_heads * plan.group_tiles * plan.splits);
  return plan;
}

size_t attention_workspace_bytes(const Attention& attention, int64_t tokens) {
  const int tiles = attention.kv_heads * group_tiles(attention);
  const int64_t token_splits = std::min<int64_t>(tokens * splits_for(attention, 1), kMostPartialBlocks / tiles);
  return std::max<size_t>(token_splits, 1) * attention.heads * partial_floats(attention.head_size) * sizeof(float);
}

}  // namespace wd
