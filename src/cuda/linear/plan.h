// How the GPU shares out a dense projection. Planning is a pure function, so it is tested without a GPU.
//
// A block owns a panel, one or two tiles of 16 rows, for one group of tokens. Its warps take the stages in turn.
#pragma once

#include <cstdint>

#include "base/fast_divisor.h"
#include "cuda/experts/tile/plan.h"
#include "ops/linear/views.h"

namespace wd {

// With more, a block would leave no room on its multiprocessor for the next kernel's.
constexpr int kMostLinearWarps = 8;
constexpr int kFewTokens = 8;    // the columns of one mma
constexpr int kManyTokens = 32;  // of four

// Every block reads all of its tokens' inputs from L2. With many tokens that is more than a tile's weights, so tiles
// share them, unless the format's scales already take a second set of sums.
WD_HOST_DEVICE constexpr int most_panel_tiles(bool many, bool scales_stages) { return many && !scales_stages ? 2 : 1; }

// That a multiprocessor's registers hold.
WD_HOST_DEVICE constexpr int resident_linear_warps(bool many) { return many ? 16 : 24; }

// Whether a call takes the kernel for a router's logits. That rounds differently, so the tokens have no say.
constexpr int kWidestLogitsRow = 4096;
bool is_like_logits(const LinearCall& call);

// What a row needs after its dot product.
struct alignas(16) RowFacts {
  static constexpr int kEntries = 4;
  uint32_t entries[kEntries];  // packed BF16's exceptions, or 0
  ExceptionRecord longer;      // in place of those, for a row that has more
  float packed_scale;
  float global_scale;
  float bias;
};

struct LinearPlan {
  int stages;         // of a tile
  int summing_warps;  // fixes the order of the sums, so it depends on the layer alone
  int warps;          // those, and any more that the outputs need
  int depth;          // stages of the panel that a warp holds: 1 or 2
  int panel_tiles;
  int panel_ends[kMaxMatrices];  // counted through the matrices
  bool wide;                     // whether 16-byte copies are aligned
  bool prefetches;               // whether L2 is asked for the stages that the warps do not hold
  int group_tokens;
  FastDivisor groups;

  // Shared memory holds the stages, [depth, panel_tiles, summing_warps], and then the rows' facts.
  int facts;
  int shared_bytes;

  [[nodiscard]] WD_HOST_DEVICE int panels() const { return panel_ends[kMaxMatrices - 1]; }
  [[nodiscard]] bool many() const { return group_tokens > kFewTokens; }
};

// For a call of up to LinearScratch::kChunkTokens tokens.
LinearPlan plan_linear(const LinearCall& call, const GpuFacts& gpu);

}  // namespace wd
