// How the grouped kernels divide a step. docs/kernels.md draws a group, a tile, a box and a task.
#pragma once

#include <cstdint>
#include <optional>

#include "base/fast_divisor.h"
#include "cuda/gpu_facts.h"
#include "ops/moe/views.h"
#include "ops/workspace.h"

namespace wd {

constexpr int kGroupedConsumerWarps = 12;
constexpr int kGroupedProducerWarps = 4;
constexpr int kGroupedTileRows = 16 * kGroupedConsumerWarps;
constexpr int kGroupedHalfRows = kGroupedTileRows / 2;
constexpr int kGroupedStepColumns = 32;  // that a quad widens at once, an octet a lane

// Weights and inputs both lie in shared memory in rows of 128 bytes, whose vector v is at place v ^ row % 8.
constexpr int kSwizzleBytes = 128;
constexpr int kSwizzleColumns = kSwizzleBytes / 2;
constexpr int kWeightBoxBytes = kGroupedTileRows * kSwizzleBytes;

constexpr int kGroupWidthStep = 16;  // the main loop is compiled for each multiple of it
constexpr int kMostGroupPairs = 192;
constexpr int kQueuedTasks = 4;
constexpr int kMostBuffers = 5;

// The main loop's sizes, for a format in the code for an architecture.
struct GroupedLoop {
  int bits;
  int span;
  bool scales_sums;  // its scales cannot go into BF16 weights exactly, so each span is summed apart
  int most_sums;     // a row's, in registers: half as many where warpgroups cannot trade them

  static WD_HOST_DEVICE constexpr GroupedLoop of(int bits, int span, wd_dtype scale_dtype, int code_version) {
    const bool scales_sums = bits == 8 || (bits == 4 && scale_dtype == WD_DTYPE_DEFAULT);
    return {bits, span, scales_sums, code_version == 90 ? kMostGroupPairs : kMostGroupPairs / 2};
  }

  [[nodiscard]] WD_HOST_DEVICE constexpr int most_pairs() const { return scales_sums ? most_sums / 2 : most_sums; }
  [[nodiscard]] WD_HOST_DEVICE constexpr int input_stage_bytes() const { return most_sums * kSwizzleBytes; }

  // For a group of that width: the columns of one turn of the loop, and of a stage of inputs.
  [[nodiscard]] WD_HOST_DEVICE constexpr int turn_columns(int width) const {
    return (scales_sums ? span == 128 : bits == 4 && 2 * width <= most_sums) ? 128 : 64;
  }
  [[nodiscard]] WD_HOST_DEVICE constexpr int input_stage_columns(int width) const {
    const int columns = input_stage_bytes() / (2 * width) & -turn_columns(width);
    return columns < 512 ? columns : 512;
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
};
struct alignas(8) GroupMember {
  int pair;
  float input_weight;
};
WD_HOST_DEVICE constexpr int group_record_bytes(int pairs) { return sizeof(GroupHeader) + pairs * sizeof(GroupMember); }

// What comes with a box of weights. Each row has the aligned words that hold its scales, and in a tile's first box its
// exceptions, bias and global scale: an odd number, which spreads the rows over the banks. Zero points follow them all.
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
  bool has_extras;  // a bias or a global scale
  int lead;         // empty columns before the first, which put a shard's spans on its scale blocks
  int columns;      // with those
  int row_lead;     // gate/up leaves room for down's lead
  int padded_rows;  // that are written, with that
  int last_block;
  int boxes;  // of a tile
  int tiles;
  int task_tiles;
  FastDivisor group_tasks;
  int blocks;

  // Shared memory has the boxes, the stages of inputs, the boxes' metadata, the queue of tasks, and the barriers.
  BoxMetadata metadata;
  int box_buffers;
  int input_buffers;
  int inputs_offset;
  int metadata_offset;
  int tasks_offset;

  static constexpr int kTaskBytes = group_record_bytes(kMostGroupPairs) + 16;
  static constexpr int kBarriersOffset = kQueuedTasks * kTaskBytes;  // from the tasks
  [[nodiscard]] int shared_bytes() const { return tasks_offset + kBarriersOffset + 3 * 16 * kMostBuffers; }

  [[nodiscard]] WD_HOST_DEVICE bool gated() const { return rows == TileRows::kGateAndUp; }
  // Of the matrix. It may lie outside.
  [[nodiscard]] WD_HOST_DEVICE int first_row(int tile, int half) const {
    return (gated() ? tile : 2 * tile + half) * kGroupedHalfRows - row_lead;
  }
  [[nodiscard]] WD_HOST_DEVICE int block_at(int column) const { return halves[0].block_column(column - lead); }
};

struct GroupedScratch {
  uint32_t* claimed_tasks;  // of each phase
  uint8_t* groups;
  Rows ordered_x;     // BF16 [T, H in whole steps]
  Rows neurons;       // BF16 [pairs, places]
  Rows pair_outputs;  // F32 [pairs, H in whole steps], with columns c and c + 8 of each 16 side by side

  static GroupedScratch of(const ExpertsStep& step, Workspace& workspace);
};

struct GroupedPlan {
  int group_pairs;  // at most
  int most_groups;
  FastDivisor top_k;
  GroupedPhase gate_up;
  GroupedPhase down;
};

// Empty when the card has too little shared memory.
std::optional<GroupedPlan> plan_grouped(const ExpertsStep& step, const GpuFacts& gpu);

}  // namespace wd
