// How the ring kernel divides a step. Planning is a pure function, so it is tested without a GPU.
#pragma once

#include <cstdint>
#include <optional>

#include "base/fast_divisor.h"
#include "cuda/experts/ring/phase.h"
#include "cuda/experts/shared_layout.h"
#include "cuda/experts/tuning.h"
#include "ops/moe/views.h"

namespace wd {

constexpr int kRingWarps = kMultiplyingWarps + 4;  // and a scheduler and three loaders
constexpr int kRingSlots = 32;
constexpr int kRounds = 2;  // even groups and large ones, then the others
constexpr int kBlockCountBits = 8;
constexpr int kMostRingBlocks = (1 << kBlockCountBits) - 1;
constexpr int kReorderingWarps = 3;  // of a block, that reorder x
constexpr int kMostPreparingBlocks = kMostRingBlocks / 2;
constexpr int kWidestRingLayer = 16384;  // bounds the workspace

// Shared memory starts with the queue of stages and the teams' sums. SharedLayout counts from the table.
constexpr int kTeamSumsOffset = 4096;
constexpr int kTeamSumsBytes = 4096;
constexpr int kTableOffset = kTeamSumsOffset + kTeams * kTeamSumsBytes;

// What one launch does. Only kWhole needs all of its blocks to run at once.
enum class RingLaunch { kWhole, kGateUp, kDown };

struct RingPlan {
  RingLaunch launch;
  int rounds;  // 1 takes all groups in the first
  int group_log2;
  int team_pairs;
  int most_late_pairs;   // a larger group is slow, so it goes in the first round
  int claim_strips;      // that a block takes at a time in the last leg; 0 if that is shared out like the others
  int preparing_blocks;  // that reorder x in 4 bits. The first clears the counter.
  FastDivisor x_octets;  // in a row
  FastDivisor top_k;
  FastDivisor blocks;
  SharedLayout shared;
  int ring_bytes;
  uint32_t window_bytes;  // of weights that a block has asked for and not yet got
  int strip_cost;         // for up to 8 pairs, where each 8 more cost 1; 0 if all strips count the same
  Head head;
  RingPhase phases[2];
};

// Empty unless the ring kernel can read this layer on this card.
std::optional<RingPlan> plan_ring(const ExpertsStep& step, const GpuFacts& gpu, const Tuning& tuning);

}  // namespace wd
