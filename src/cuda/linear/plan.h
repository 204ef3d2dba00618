// How the GPU shares out a dense projection. Planning is a pure function, so it is tested without a GPU.
//
// A block owns one tile, 16 rows of weights, for one group of tokens. Its warps take the tile's stages in turn.
#pragma once

#include <cstdint>

#include "base/fast_divisor.h"
#include "cuda/experts/tile/plan.h"
#include "ops/linear/views.h"

namespace wd {

constexpr int kMostLinearWarps = 16;
constexpr int kMostLinearDepth = 4;
constexpr int kFewTokens = 8;      // the columns of one mma
constexpr int kManyTokens = 32;    // of four
constexpr int kNormColumns = 256;  // that a warp norms at a time: the order of the mean square's sum

// Scaled formats keep a second set of sums, and with many tokens these need more registers.
WD_HOST_DEVICE constexpr int resident_linear_warps(bool scaled_sums, bool many) {
  return scaled_sums && many ? 16 : 24;
}

// Where a block finds its gained sums.
enum class Inputs : uint8_t {
  kGlobal,  // it reads them in place
  kCopied,  // it copies them to shared memory
  kFused,   // it works them out, into shared memory
};

// What a row needs after its dot product.
struct RowFacts {
  ExceptionRecord exceptions;
  float packed_scale;
  float global_scale;
  float bias;
};

struct LinearPlan {
  int stages;                   // of a tile
  int summing_warps;            // fixes the order of the sums, so it depends on the layer alone
  int warps;                    // those, and any more that the outputs need
  int depth;                    // stages that a warp holds
  int tile_ends[kMaxMatrices];  // counted through the matrices
  bool wide;                    // whether 16-byte copies are aligned

  bool norm_first;  // whether a launch before this one leaves the gained sums and factors in the workspace
  Inputs inputs;
  int group_tokens;
  FastDivisor groups;

  // Byte offsets in shared memory, where the warps' stages come first.
  int facts;
  int squares;
  int staged;
  int staged_stride;
  int shared_bytes;

  [[nodiscard]] WD_HOST_DEVICE int tiles() const { return tile_ends[kMaxMatrices - 1]; }
};

// For a call of up to LinearScratch::kChunkTokens tokens.
LinearPlan plan_linear(const LinearCall& call, const GpuFacts& gpu);

}  // namespace wd
