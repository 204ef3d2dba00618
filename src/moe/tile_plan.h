// How the tile kernels divide a step. Planning is a pure function, so it is tested without a GPU.
//
// A tile is 16 rows of one expert. A stage is the run of a tile's columns that one warp copies and multiplies at once.
#pragma once

#include <cstdint>
#include <optional>

#include "base/fast_divisor.h"
#include "moe/tuning.h"
#include "moe/views.h"

namespace wd {

constexpr int kTileRows = 16;
constexpr int kMaxTileWarps = 16;
constexpr int kRingStages = 2;
constexpr int kSlotBytes = kTileRows * 4;  // one pair's partial sums for a tile

WD_HOST_DEVICE constexpr int stage_columns(int bits) { return bits == 16 ? 128 : 256; }
WD_HOST_DEVICE constexpr int stage_bytes(int bits) { return kTileRows * stage_columns(bits) * bits / 8; }

struct GpuFacts {
  int multiprocessors;
  int shared_bytes_per_block;
  int shared_bytes_per_multiprocessor;
};

// What the two kernels have in common. Shared memory holds the warps' rings, the slots, then the expert table.
struct StreamPlan {
  int blocks;
  int warps;
  int stages;  // of one tile
  int lead;    // empty columns before the first, which put a shard's stages on its scale blocks
  bool wide;   // whether 16-byte copies are aligned
  bool evict_first;
  int slots_offset;
  int table_offset;
  int shared_bytes;
};

// An item is one tile of one chosen expert. A block takes whole items, and its warps take the stages in turn.
struct GateUpPlan {
  StreamPlan stream;
  FastDivisor tiles;  // of one expert
  int run_log2;       // a block takes this many neighbouring items at a time, so that it reuses x
  int batch_pairs;    // pairs served by one pass over an item
  bool release_late;
  int prefetch_bytes;  // of the down weights, asked for by each warp as it runs out of work
  FastDivisor prefetches_per_expert;
};

// A block owns tiles of y. Its warps share out the parts, each a run of one expert's stages with a slot for each pair.
// A segment is a run of stages that is summed first. It depends only on the layer, so the bits never depend on the
// batch.
struct DownPlan {
  StreamPlan stream;
  int tile_rows;
  FastDivisor parts;  // of one expert's tile
  int part_stages;
  int segment_parts;
};

struct TilePlan {
  GateUpPlan gate_up;
  DownPlan down;
};

// Byte offsets inside the expert table, which says which pairs chose each expert.
struct TableLayout {
  static constexpr int kChosenBits = 0;
  static constexpr int kCounters = 128;
  static constexpr int kExpertCounts = 144;
  int groups, pair_experts, pair_ranks, members, pair_weights, bytes;

  WD_HOST_DEVICE TableLayout(int experts, int pairs)
      : groups(kExpertCounts + 4 * experts),
        pair_experts(groups + 4 * (experts < pairs ? experts : pairs)),
        pair_ranks(pair_experts + 2 * pairs),
        members(pair_ranks + 2 * pairs),
        pair_weights(members + 2 * round_up(pairs, 2)),
        bytes(pair_weights + 4 * pairs) {}
};

// Empty when the card has too little shared memory for the step.
std::optional<TilePlan> plan_tiles(const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning);

// Whether every 16 bytes of every row start on a multiple of 16.
bool rows_are_wide(const Matrix& matrix, int bits);

}  // namespace wd
