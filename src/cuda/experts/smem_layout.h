// What the tile and ring planners have in common: a step's sizes, and the start of a block's shared memory.
#pragma once

#include "cuda/gpu_facts.h"
#include "ops/moe/views.h"

namespace wd {

constexpr int kTileRows = 16;
constexpr int kMaxGroupPairs = 32;
constexpr int kStageAlignment = 1024;
constexpr int kMostTablePairs = 4096;  // in a block's table of experts

// Byte offsets in a block's shared memory. The expert table comes first. The rings and slots follow, and lend their
// room to the scratch that building the table needs.
struct SmemLayout {
  static constexpr int kGroupCount = 0;
  static constexpr int kGroupDivisor = 4;
  static constexpr int kWorkCounter = 8;
  static constexpr int kBlockShare = 16;
  static constexpr int kGroups = 32;
  static constexpr int kOneWarpPairs = 32;  // one warp builds so small a table
  int members, pair_experts, pair_weights;
  int rings, slots;
  int counts, expert_groups, pair_ranks, run_totals;  // the scratch
  int bytes;
};

// The weights that each block asks L2 for before it has its table. The last pairs' experts are sure to be read: each
// block takes a run of one, and the runs are spread over the matrix.
struct L2Prefetch {
  static constexpr int kSlices = 4;
  int slice_bytes;
  int pairs_log2;
  int spacing;
};

L2Prefetch plan_l2_prefetch(const ExpertsStep& step, const Matrix& matrix, int blocks, int slice_kibibytes);

// A group is one expert with up to `group_pairs` of its pairs.
int most_groups(const ExpertsStep& step, int group_pairs);

// Whether there are over four for each expert. Otherwise most groups fit one multiplication, and wait for memory.
bool has_many_pairs(const ExpertsStep& step);

// The weights of one expert, and of as many as a step can choose.
int64_t expert_bytes(const Experts& experts);
int64_t most_step_bytes(const ExpertsStep& step);

SmemLayout lay_out_smem(const ExpertsStep& step, int group_pairs, int ring_bytes, int slot_bytes);

// The shared memory for a block to ask for. Blocks start wherever there is room first, so where each can have a
// multiprocessor to itself, it asks for over half.
int spread_out(int shared_bytes, int blocks, const GpuFacts& gpu);

// Whether every 16 bytes of every row start on a multiple of 16.
bool rows_are_wide(const Matrix& matrix, int bits);

// Whether TMA can read it.
bool fits_tensor_map(const Matrix& matrix, int bits);

// One expert's weights, or 0 unless they are one run of bytes that can be prefetched.
int64_t dense_bytes(const Matrix& matrix, int bits);

// Whether a row's result is its dot product, with no bias or global scale.
bool is_plain(const Matrix& matrix);

}  // namespace wd
