// How the tile kernels divide a step. Planning is a pure function, so it is tested without a GPU.
//
// A tile is 16 rows of one expert. A stage is the run of a tile's columns that one warp copies and multiplies at once.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "base/fast_divisor.h"
#include "cuda/experts/smem_layout.h"
#include "cuda/experts/tuning.h"
#include "ops/moe/views.h"

namespace wd {

constexpr int kMaxTileWarps = 16;
constexpr int kMaxDirectWarps = 24;
constexpr int kDirectStages = 2;
constexpr int kDirectPairs = 4;    // that share a direct gate/up block
constexpr int kDirectWindow = 64;  // the runs of pairs among which they are sought
constexpr int kWarpStages = 2;
constexpr int kSlotBytes = kTileRows * 4;  // one pair's partial sums for a tile

WD_HOST_DEVICE constexpr bool is_fp8_with_wide_blocks(int bits, int span) { return bits == 8 && span >= 128; }

// The warps of the direct down kernel that a multiprocessor holds. FP8 with wide blocks needs only 64 registers.
WD_HOST_DEVICE constexpr int direct_down_warps(int bits, int span) {
  return is_fp8_with_wide_blocks(bits, span) ? 32 : kMaxDirectWarps;
}

WD_HOST_DEVICE constexpr int stage_columns(int bits) { return bits == 16 ? 128 : 256; }
WD_HOST_DEVICE constexpr int stage_bytes(int bits) { return kTileRows * stage_columns(bits) * bits / 8; }

// How one projection is cut into stages.
struct StageGrid {
  int stages;  // of one tile
  int stage_width;
  int lead;    // empty columns before the first, which put a shard's stages on its scale blocks
  bool wide;   // whether 16-byte copies are aligned
  bool plain;  // no bias, global scale or weight on the input
  FastDivisor top_k;

  [[nodiscard]] WD_HOST_DEVICE int column_of(int stage) const { return stage * stage_width - lead; }
};

// What the two streaming kernels have in common.
struct StreamPlan : StageGrid {
  int blocks;
  int warps;
  int group_log2;  // a group is one expert with up to this many of its pairs
  SmemLayout shared;
};

// An item is one tile of one group. Each block has a run of items, and a warp takes a whole item at a time. The last
// few are spread out by stages, so that the warps finish together.
struct GateUpPlan {
  StreamPlan stream;
  int tile_neurons;
  int tiles;
  int bundle_log2;  // neighbouring tiles of a group that a block takes together, so that they share x in L1
  int spread_items;
  FastDivisor stages;
  FastDivisor blocks;
  int prefetch_bytes;  // of the down weights, asked for by each warp as it runs out of work
  FastDivisor prefetches_per_expert;
  L2Prefetch l2_prefetch;
};

// A block owns a run of tiles of y. Its warps share out the parts, each a run of one group's stages, with a slot for
// each pair. A round is as many tiles as there are slots for. A segment is a run of stages that is summed first: it
// depends only on the layer, so the bits never depend on the batch.
struct DownPlan {
  StreamPlan stream;
  int tile_rows;
  int block_tiles;
  FastDivisor round_tiles;
  FastDivisor parts;  // of one group's tile
  int part_stages;
  int segment_parts;
};

// A kernel whose blocks hold all of their stages at once. Shared memory has the token's routing, slots, then stages.
struct DirectPlan {
  static constexpr int kExperts = 0;
  static constexpr int kWeights = 2 * WD_MAX_TOP_K;
  static constexpr int kSlots = kWeights + 4 * WD_MAX_TOP_K;
  StageGrid grid;
  int buffers;
  int tile_rows;
  int group_pairs;      // 1 or kDirectPairs
  int prefetch_blocks;  // gate/up: the last blocks, which each ask for a slice of their down weights
  int prefetch_bytes;
  int prefetch_spacing;
  int segment_stages;  // down: as in DownPlan
  int tiles;
  int warps;
  int shared_bytes;
};

struct TilePlan {
  std::variant<GateUpPlan, DirectPlan> gate_up;
  std::variant<DownPlan, DirectPlan> down;

  [[nodiscard]] bool direct_gate_up() const { return std::holds_alternative<DirectPlan>(gate_up); }
  [[nodiscard]] bool direct_down() const { return std::holds_alternative<DirectPlan>(down); }
};

// Empty when the card has too little shared memory for the step.
std::optional<TilePlan> plan_tiles(const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning);

}  // namespace wd
