// How the grouped kernels divide a step. docs/kernels.md draws a group, a tile, a box and a task, and explains
// slabs and stripes.
#pragma once

#include <cstdint>
#include <optional>

#include "base/fast_divisor.h"
#include "cuda/experts/tuning.h"
#include "cuda/gpu_facts.h"
#include "ops/moe/views.h"
#include "ops/workspace.h"

namespace wd {

constexpr int kGroupedProducerWarps = 4;
constexpr int kGroupedStepColumns = 32;  // that a quad widens at once, an octet a lane

// Weights and inputs both lie in shared memory in rows of 128 bytes, whose vector v is at place v ^ row % 8.
constexpr int kSwizzleBytes = 128;
constexpr int kSwizzleColumns = kSwizzleBytes / 2;

constexpr int kGroupWidthStep = 16;  // the main loop is compiled for each multiple of it
constexpr int kMostGroupPairs = 192;
constexpr int kQueuedTasks = 4;
constexpr int kMostBuffers = 5;
constexpr int kMostStripes = 64;
constexpr int kSlabStepColumns = 768;  // whole tiles of either height

// The main loop's sizes, for a format in the code for an architecture.
struct GroupedLoop {
  int bits;
  int span;
  bool scales_sums;  // its scales cannot go into BF16 weights exactly
  bool on_hopper;    // where warpgroups can trade registers
  bool narrow;       // a build for small groups, whose sums take fewer registers

  static WD_HOST_DEVICE constexpr GroupedLoop of(int bits, int span, wd_dtype scale_dtype, int code_version) {
    return {bits, span, bits == 8 || (bits == 4 && scale_dtype == WD_DTYPE_DEFAULT), code_version == 90, false};
  }

  // Wider formats wait for memory either way, and a second set of sums would not fit.
  [[nodiscard]] WD_HOST_DEVICE constexpr bool can_be_narrow() const { return on_hopper && bits <= 8 && !sums_apart(); }
  [[nodiscard]] WD_HOST_DEVICE constexpr GroupedLoop narrowed(bool wanted) const {
    return {bits, span, scales_sums, on_hopper, wanted && can_be_narrow()};
  }

  // Under long spans the sums change their unit from one scale to the next. Short ones are each summed apart.
  [[nodiscard]] WD_HOST_DEVICE constexpr bool changes_unit() const { return scales_sums && span == 128; }
  [[nodiscard]] WD_HOST_DEVICE constexpr bool sums_apart() const { return scales_sums && !changes_unit(); }

  // What a narrow build saves goes to a fourth warpgroup in 4 bits, and in FP8 to blocks that sum stripes beside it.
  [[nodiscard]] WD_HOST_DEVICE constexpr bool has_room_for_sums() const { return narrow && bits == 8; }
  [[nodiscard]] WD_HOST_DEVICE constexpr int warps_sharing_registers() const { return narrow ? 20 : 16; }
  [[nodiscard]] WD_HOST_DEVICE constexpr int consumer_warps() const { return narrow && bits == 4 ? 16 : 12; }
  [[nodiscard]] WD_HOST_DEVICE constexpr int consumer_registers() const { return narrow ? 104 : 152; }
  [[nodiscard]] WD_HOST_DEVICE constexpr int tile_rows() const { return 16 * consumer_warps(); }
  [[nodiscard]] WD_HOST_DEVICE constexpr int box_bytes() const { return tile_rows() * kSwizzleBytes; }
  [[nodiscard]] WD_HOST_DEVICE constexpr int box_columns() const { return kSwizzleBytes * 8 / bits; }
  [[nodiscard]] WD_HOST_DEVICE constexpr int most_sums() const { return kMostGroupPairs / (on_hopper ? 1 : 2); }
  [[nodiscard]] WD_HOST_DEVICE constexpr int input_stage_bytes() const { return most_sums() * kSwizzleBytes; }
  [[nodiscard]] WD_HOST_DEVICE constexpr int most_pairs() const {
    return narrow ? 80 : most_sums() / (sums_apart() ? 2 : 1);
  }

  // For a group of that width, the columns of a turn of the loop. One of a whole box has the fewest branches.
  [[nodiscard]] WD_HOST_DEVICE constexpr int turn_columns(int width) const {
    if (sums_apart() || bits > 8) return 64;
    if (narrow || (on_hopper && bits == 8)) return box_columns();
    return 2 * width <= most_sums() ? 128 : 64;
  }
  // Whole turns, or half of one.
  [[nodiscard]] WD_HOST_DEVICE constexpr int input_stage_columns(int width) const {
    const int turn = turn_columns(width);
    const int columns = input_stage_bytes() / (2 * width);
    if (columns < turn) return turn / 2;
    return columns < 512 ? columns & -turn : 512;
  }
  // The columns that are widened before they are multiplied: as many as registers hold.
  [[nodiscard]] WD_HOST_DEVICE constexpr int run_columns(int width) const {
    if (narrow) return width <= 48 ? 128 : 64;
    return input_stage_columns(width) < turn_columns(width) ? input_stage_columns(width) : turn_columns(width);
  }
};

// Lane t of a quad takes word t of each 16 bytes of a row, and widens them to the tensor cores' columns 2t and 2t + 1
// of each eight. A dot product does not care about order, so the inputs are put in that one: this is the column at
// `place`.
WD_HOST_DEVICE constexpr int column_at_place(int bits, int place) {
  const int step = place & -kGroupedStepColumns;
  const int pair = place >> 3 & 3;
  const int lane = place >> 1 & 3;
  const int half = place & 1;
  if (bits == 4) return step + 8 * lane + pair + 4 * half;
  if (bits == 8) return step + (pair & 2) * 8 + 4 * lane + (pair & 1) * 2 + half;
  return bits == 12 ? step + 8 * lane + 2 * pair + half : place;
}

WD_HOST_DEVICE constexpr int place_of_column(int bits, int column) {
  const int step = column & -kGroupedStepColumns;
  if (bits == 4) return step + (column & 3) * 8 + (column >> 2 & 6) + (column >> 2 & 1);
  if (bits == 8) return step + (column & 17) + (column & 2) * 4 + (column >> 1 & 6);
  return column_at_place(bits, column);
}

// A group's record in the workspace is this, and then its members. One of size 0 follows the last.
struct alignas(16) GroupHeader {
  int expert;
  int size;
  int expert_groups;
  uint32_t finished_tasks;  // of gate/up
};
struct alignas(8) GroupMember {
  int pair;
  float input_weight;
};
WD_HOST_DEVICE constexpr int group_record_bytes(int pairs) { return sizeof(GroupHeader) + pairs * sizeof(GroupMember); }

// What comes with a box of weights. Each row has the aligned words that hold its scales, in a tile's first box its
// exceptions, and in the last its global scale and bias: an odd number, which spreads the rows over the banks. Zero
// points follow them all.
struct BoxMetadata {
  int exceptions;
  int extras;
  int pitch;
  int zero_points;
  int zero_point_pitch;  // from eight rows to the next
  int bytes;
};

enum class TileRows : uint8_t { kGateAndUp, kUp, kDown };

// One projection. A tile's halves are gate rows and the same up rows, or else neighbouring rows of one matrix.
struct GroupedPhase {
  Matrix halves[2];
  const uint8_t* scales_end[2];  // nothing is read from these on
  const uint8_t* bias_end[2];
  TileRows rows;
  bool wide;  // whether 16-byte copies of the weights are aligned
  bool by_tma;
  bool straddles;   // whether boxes may end inside a line of L2, which the next box then needs
  bool plain;       // by TMA, and no tensor of metadata ends inside a word
  bool skewed;      // whether a row's scales may start inside a word
  bool has_extras;  // a bias or a global scale
  int half_rows;
  int lead;         // empty columns before the first, which put a shard's spans on its scale blocks
  int columns;      // with those
  int row_lead;     // gate/up leaves room for down's lead
  int padded_rows;  // that are written, with that
  int last_block;
  int boxes;  // of a tile
  int first_tile;
  int end_tile;
  int task_tiles;
  FastDivisor group_tasks;
  BoxMetadata metadata;

  // The same projection, for at most that many of its rows.
  [[nodiscard]] GroupedPhase slab(int first, int count) const;

  [[nodiscard]] WD_HOST_DEVICE bool gated() const { return rows == TileRows::kGateAndUp; }
  // Of the matrix. It may lie outside.
  [[nodiscard]] WD_HOST_DEVICE int first_row(int tile, int half) const {
    return (gated() ? tile : 2 * tile + half) * half_rows - row_lead;
  }
  [[nodiscard]] WD_HOST_DEVICE int block_at(int column) const { return halves[0].block_column(column - lead); }
};

// Shared memory has the boxes, the stages of inputs, the boxes' metadata, the queue of tasks, and the barriers.
struct GroupedLayout {
  int box_buffers;
  int input_buffers;
  int inputs_offset;
  int metadata_offset;
  int metadata_bytes;  // of a box
  int tasks_offset;

  static constexpr int kTaskBytes = group_record_bytes(kMostGroupPairs) + 16;
  static constexpr int kBarriersOffset = kQueuedTasks * kTaskBytes;  // from the tasks
  [[nodiscard]] int shared_bytes() const { return tasks_offset + kBarriersOffset + 3 * 16 * kMostBuffers; }
};

struct GroupedCounts {
  int groups;
  uint32_t finished_tasks;  // of gate/up
};

struct GroupedScratch {
  GroupedCounts* counts;
  uint32_t* claimed_tasks;  // of each launch
  uint32_t* stripe_counts;  // of finished tasks
  uint8_t* groups;
  Rows ordered_x;     // BF16 [T, H in whole steps]
  Rows neurons;       // BF16 [pairs, places]
  Rows pair_outputs;  // F32 [pairs, a slab's outputs], with columns c and c + 8 of each 16 side by side

  static GroupedScratch of(const ExpertsStep& step, Workspace& workspace);
};

struct GroupedPlan {
  int group_pairs;  // at most
  int most_groups;
  FastDivisor top_k;
  GroupedLoop loop;
  int slab_columns;  // of y, whose pairs' outputs the workspace holds at once
  int stripe_tasks;  // that each group has in a stripe, or 0 for no stripes
  GroupedPhase gate_up;
  GroupedPhase down;
  GroupedLayout layout;
  int guessed_boxes;  // that a block asks L2 for while the pairs are sorted
};

// If gate/up and each of the narrowest slabs have their own.
inline int most_grouped_launches(const Experts& experts) { return 1 + ceil_div(experts.hidden, kSlabStepColumns); }

// Empty when the card has too little shared memory.
std::optional<GroupedPlan> plan_grouped(const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning);

}  // namespace wd
