// How the ring kernel divides a step. Planning is a pure function, so it is tested without a GPU.
#pragma once

#include <cstdint>

#include "base/fast_divisor.h"
#include "cuda/experts/ring/phase.h"
#include "cuda/experts/smem_layout.h"
#include "cuda/experts/tuning.h"
#include "ops/moe/views.h"
#include "ops/workspace.h"

// As has_tma(), for the preprocessor.
#if __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
#define WD_HAS_RING
#endif

namespace wd {

constexpr int kRingWarps = kConsumerWarps + 4;  // and a scheduler and three loaders
constexpr int kRingSlots = 32;
constexpr int kRounds = 2;  // even groups and large ones, then the others
constexpr int kBlockCountBits = 8;
constexpr int kMostRingBlocks = (1 << kBlockCountBits) - 1;
constexpr int kReorderingWarps = 3;  // of a block, that reorder x
constexpr int kMostPreparingBlocks = kMostRingBlocks / 2;
constexpr int kWidestRingLayer = 16384;  // bounds the workspace

// Shared memory starts with the queue of stages and the warpgroups' sums. SmemLayout counts from the table.
constexpr int kQuarterSumsOffset = 4096;
constexpr int kQuarterSumsBytes = 4096;
constexpr int kTableOffset = kQuarterSumsOffset + kRingConsumers * kQuarterSumsBytes;

// What one launch does. Only kWhole needs all of its blocks to run at once.
enum class RingLaunch { kWhole, kGateUp, kDown };

// What the blocks of one launch tell each other. Each part has cache lines of its own.
struct RingSignals {
  uint32_t arrivals;  // a count of blocks for each meeting
  uint32_t unused[31];
  uint32_t claimed;  // strips of the last leg
  uint32_t also_unused[31];
  uint64_t prepared[kMostPreparingBlocks];
};

struct RingScratch {
  Rows pair_outputs;  // F32 [pairs, H]
  Rows ordered_x;     // BF16 [T,H], in 4 bits
  RingSignals* signals;

  static RingScratch of(const ExpertsStep& step, Workspace& workspace);
};

struct RingPlan {
  RingScratch scratch;  // filled in at the launch
  RingLaunch launch;
  int rounds;  // 1 takes all groups in the first
  int group_log2;
  int warpgroup_pairs;
  int most_late_pairs;   // a larger group is slow, so it goes in the first round
  int claim_strips;      // that a block takes at a time in the last leg; 0 if that is shared out like the others
  int preparing_blocks;  // that reorder x in 4 bits. The first also clears the counts.
  FastDivisor x_octets;  // in a row
  FastDivisor top_k;
  FastDivisor blocks;
  SmemLayout shared;
  int ring_bytes;
  uint32_t window_bytes;  // of weights that a block has asked for and not yet got
  int strip_cost;         // for up to 8 pairs, where each 8 more cost 1; 0 if all strips count the same
  L2Prefetch l2_prefetch;
  RingPhase phases[2];
};

// That one launch takes.
int most_ring_tokens(const Experts& experts, int top_k);

// Why the ring cannot read this layer on this card, or null if it can.
const char* ring_obstacle(const Experts& experts, const GpuFacts& gpu);

RingPlan plan_ring(const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning);

}  // namespace wd
