// How the GPU shares out decode attention.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/attention/views.h"

namespace wd {

constexpr int kAttentionWarps = 8;
constexpr int kStepKeys = 16;  // that a warp takes at a time
constexpr int kRoundKeys = kAttentionWarps * kStepKeys;
constexpr int kTileHeads = 8;  // of q, with one head of k and v: the columns of an mma
constexpr int kMostSplits = 64;

// A block takes one tile of heads and one split of a sequence's visible keys.
struct AttentionPlan {
  int group_tiles;  // for each head of k and v
  int least_split_keys;
  int splits;        // the most that a sequence gets; with more than one, a second kernel merges them
  int chunk_tokens;  // that a launch takes, so that their partial results fit the workspace

  // The keys in each split but the last. Where `splits` is all that the layer allows, or all that the cache could
  // fill, this depends on the layer and the sequence alone.
  [[nodiscard]] WD_HOST_DEVICE int split_keys(int visible) const {
    const int even = round_up(ceil_div(visible, splits), kRoundKeys);
    return even > least_split_keys ? even : least_split_keys;
  }
};

// A partial result is a head's sums, then its peak score and its mass, padded to a multiple of 16 bytes.
WD_HOST_DEVICE constexpr int partial_floats(int head_size) { return head_size + 4; }

AttentionPlan plan_attention(const AttentionCall& call, bool batch_invariant);

size_t attention_workspace_bytes(const Attention& attention, int64_t tokens);

}  // namespace wd
