// How the grouped kernels divide a step. docs/kernels.md draws a group, a tile, a stage and a task.
#pragma once

#include <cstdint>
#include <optional>

#include "base/fast_divisor.h"
#include "cuda/gpu_facts.h"
#include "ops/moe/views.h"
#include "ops/workspace.h"

namespace wd {

constexpr int kGroupedTileRows = 128;
constexpr int kGroupedConsumerWarps = kGroupedTileRows / 16;
constexpr int kGroupedProducerWarps = 4;
constexpr int kGroupedStepColumns = 32;  // that a quad widens at once, an octet a lane
constexpr int kSwizzleColumns = 64;      // of the inputs, which lie in shared memory as wgmma reads them
constexpr int kMostGroupedStages = 4;
constexpr int kQueuedTasks = 4;

// The main loop is compiled for each of these N: 16, 32, 48, 64, 96, 128 ... 256.
constexpr int kGroupWidths = 10;
WD_HOST_DEVICE constexpr int group_width(int index) { return index < 4 ? 16 * (index + 1) : 32 * (index - 1); }
WD_HOST_DEVICE constexpr int group_width_index(int pairs) { return pairs <= 64 ? (pairs - 1) / 16 : (pairs + 63) / 32; }
constexpr int kMostGroupPairs = group_width(kGroupWidths - 1);

// What the main loop needs to know of a format.
struct GroupedFormat {
  int bits;
  int span;
  bool scales_sums;  // its scales cannot go into BF16 weights exactly, so each span is summed apart

  static WD_HOST_DEVICE constexpr GroupedFormat of(int bits, int span, wd_dtype scale_dtype) {
    return {bits, span, bits == 8 || (bits == 4 && scale_dtype == WD_DTYPE_DEFAULT)};
  }
  template <class Codec>
  static WD_HOST_DEVICE constexpr GroupedFormat of() {
    return of(Codec::Element::kBits, Codec::kSpan, Codec::kScaleDtype);
  }

  // Registers hold one set of sums for 256 pairs, or half of that where warpgroups cannot trade them.
  [[nodiscard]] WD_HOST_DEVICE constexpr int most_pairs(int code_version) const {
    return kMostGroupPairs / (scales_sums ? 2 : 1) / (code_version == 90 ? 1 : 2);
  }

  // The columns of one turn of the main loop, which widens each half while the other is multiplied.
  [[nodiscard]] WD_HOST_DEVICE constexpr int turn_columns(int width) const {
    return (scales_sums ? span == 128 : bits == 4 && width <= 128) ? 128 : 64;
  }
};

// Lane t of a quad takes word t of each 16 bytes of a row, and widens them to the tensor cores' columns 2t and 2t + 1
// of each eight. A dot product does not care about order, so the inputs are put in that one: this is the column at
// `place`.
WD_HOST_DEVICE constexpr int column_in_widened_order(int bits, int place) {
  const int step = place & -kGroupedStepColumns;
  const int pair = place >> 3 & 3;
  const int lane = place >> 1 & 3;
  const int half = place & 1;
  if (bits == 4) return step + 8 * lane + pair + 4 * half;
  if (bits == 8) return step + (pair & 2) * 8 + 4 * lane + (pair & 1) * 2 + half;
  return bits == 12 ? step + 8 * lane + 2 * pair + half : place;
}

// A group's record in the workspace is this, and then its members. One of size 0 follows the last.
struct alignas(16) GroupHeader {
  int expert;
  int size;
  int expert_groups;
};
struct alignas(8) GroupMember {
  int pair;
  float weight;
};
WD_HOST_DEVICE constexpr int group_record_bytes(int pairs) { return sizeof(GroupHeader) + pairs * sizeof(GroupMember); }

// Byte offsets in a stage, which starts with the inputs. Pitches are odd numbers of vectors or words, which spreads the
// rows over the banks. A row's metadata is the aligned words that hold its scales, its zero points or exceptions, and
// lastly its bias and global scale.
struct GroupedStage {
  int columns;
  int weights;
  int pitch;
  int metadata;
  int metadata_pitch;
  int second_field;

  [[nodiscard]] WD_HOST_DEVICE int bias() const { return metadata_pitch - 8; }
  [[nodiscard]] WD_HOST_DEVICE int global_scale() const { return metadata_pitch - 4; }
  [[nodiscard]] int bytes() const { return metadata + kGroupedTileRows * metadata_pitch; }
};

enum class TileRows : uint8_t { kGateAndUp, kUp, kDown };

// One projection. A warp has 16 rows of a tile: 8 of each half.
struct GroupedPhase {
  Matrix halves[2];
  const uint8_t* scales_end[2];  // nothing is read from these on
  const uint8_t* bias_end[2];
  TileRows rows;
  bool wide;        // whether 16-byte copies of the weights are aligned
  bool has_extras;  // a bias or a global scale
  int lead;         // empty columns before the first, which put a shard's spans on its scale blocks
  int columns;      // with those
  int last_block;
  int neuron_lead;                       // down's, for which gate/up leaves room
  int neuron_places;                     // that gate/up writes
  int warp_rows[kGroupedConsumerWarps];  // from the first warp's row at a place to each warp's
  int tiles;
  int task_tiles;
  FastDivisor group_tasks;
  int blocks;
  GroupedStage stages[kGroupWidths];

  // The matrix row at a place in a tile. It may be outside the matrix.
  [[nodiscard]] WD_HOST_DEVICE int row_at(int bits, int tile, int warp, int half, int quad) const {
    if (rows == TileRows::kDown) return tile * kGroupedTileRows + 16 * warp + 2 * quad + half;
    return column_in_widened_order(bits, neuron_place(tile, warp, half) + quad) - neuron_lead;
  }
  // Gate/up takes its rows in the order in which down wants its inputs.
  [[nodiscard]] WD_HOST_DEVICE int neuron_place(int tile, int warp, int half) const {
    const int index = tile * kGroupedConsumerWarps + warp;
    return 8 * (rows == TileRows::kGateAndUp ? index : 2 * index + half);
  }
  [[nodiscard]] WD_HOST_DEVICE int block_at(int column) const { return halves[0].block_column(column - lead); }
};

struct GroupedScratch {
  uint32_t* claimed_tasks;  // of each phase
  uint8_t* groups;
  Rows ordered_x;     // BF16 [T, H in whole steps]
  Rows neurons;       // BF16 [pairs, places]
  Rows pair_outputs;  // F32 [pairs, H]

  static GroupedScratch of(const ExpertsStep& step, Workspace& workspace);
};

struct GroupedPlan {
  // Shared memory has the stages, then the queue of tasks, then the barriers of both.
  static constexpr int kTaskBytes = group_record_bytes(kMostGroupPairs) + 16;
  static constexpr int kQueueBytes = kQueuedTasks * kTaskBytes + 16 * (kMostGroupedStages + kQueuedTasks);

  int group_pairs;  // at most
  int most_groups;
  int stages;
  int stage_bytes;
  FastDivisor top_k;
  GroupedPhase gate_up;
  GroupedPhase down;

  [[nodiscard]] int shared_bytes() const { return stages * stage_bytes + kQueueBytes; }
};

// Empty when the card has too little shared memory.
std::optional<GroupedPlan> plan_grouped(const ExpertsStep& step, const GpuFacts& gpu);

}  // namespace wd
