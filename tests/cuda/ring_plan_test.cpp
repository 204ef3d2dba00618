#include "cuda/experts/ring/plan.h"

#include <gtest/gtest.h>

#include <array>

#include "cuda/experts/ring/burst_plan.h"
#include "cuda/random_step.h"

namespace wd {
namespace {

Tuning random_ring_tuning(std::mt19937& random) {
  Tuning tuning;
  for (const Knob& knob : tuning_knobs()) {
    if (knob.name.starts_with("ring_") && !knob.changes_bits && random() % 2 == 0) {
      tuning.*knob.field = knob.lowest + static_cast<int>(random() % (knob.highest - knob.lowest + 1));
    }
  }
  return tuning;
}

void expect_every_stage_fits(const RingPlan& plan, const RingPhase& phase, int bits) {
  for (int size = 0; size <= plan.group_log2; ++size) {
    ASSERT_GE(phase.most_strips[size], 1);
    ASSERT_LE(phase.most_strips[size], phase.band_strips);
    for (int strips = 1; strips <= phase.most_strips[size]; ++strips) {
      const int units = phase.stage_units[strips - 1][size];
      ASSERT_GE(units, 1);
      ASSERT_LE(strips * ceil_div(1 << size, plan.warpgroup_pairs), kRingConsumers);
      ASSERT_LE(phase.lay_out(bits, strips, units, 1 << size, true).bytes, plan.ring_bytes);
    }
  }
}

TEST(RingPlan, EveryBatchOfAReadableLayerFitsAndIsCovered) {
  std::mt19937 random(1);
  const std::array<uint8_t, 1> bias{};
  for (int i = 0; i < 3000; ++i) {
    ExpertsStep step = random_step(random, kRingStepColumns);
    if (i % 4 < 2) step.tokens = most_ring_tokens(step.experts, step.top_k);
    if (i % 2 == 0) step.tokens = 1 + static_cast<int>(random() % step.tokens);
    if (i % 3 == 0) step.experts.up.bias.data = step.experts.down.bias.data = bias.data();
    GpuFacts gpu = i % 7 < 3 ? kH200 : kH100;
    if (i % 5 == 0) gpu = {16, gpu.shared_bytes_per_block, gpu.memory_gigabytes_per_second * 16 / gpu.multiprocessors};
    ASSERT_EQ(ring_obstacle(step.experts, gpu), nullptr);
    const RingPlan plan = plan_ring(step, gpu, random_ring_tuning(random));
    ASSERT_GT(plan.ring_bytes, 0);
    ASSERT_LE(kTableOffset + plan.shared.bytes, gpu.shared_bytes_per_block);
    for (const RingPhase& phase : plan.phases) {
      ASSERT_GE(phase.strips * phase.strip_rows, phase.halves[0].rows);
      ASSERT_TRUE(phase.tiles == 2 || (plan.group_log2 <= 3 && !phase.lone_warps));
      expect_every_stage_fits(plan, phase, format_info(step.experts.format).bits);
    }
  }
}

TEST(RingPlan, OtherLayersAndSmallCardsAreLeftToTheTileKernels) {
  std::mt19937 random(2);
  const ExpertsStep step = random_step(random, kRingStepColumns);
  EXPECT_EQ(ring_obstacle(step.experts, kH100), nullptr);
  EXPECT_NE(ring_obstacle(step.experts, kL4), nullptr);
  ExpertsStep ragged = step;
  ragged.experts.down.columns += 8;
  EXPECT_NE(ring_obstacle(ragged.experts, kH100), nullptr);
  ExpertsStep unaligned = step;
  unaligned.experts.up.weights.row_stride += 4;
  EXPECT_NE(ring_obstacle(unaligned.experts, kH100), nullptr);
}

TEST(RingPlan, FasterMemoryGetsLargerStagesExceptInFourBits) {
  struct Case {
    wd_format format;
    GpuFacts gpu;
    int tiles, stage_kibibytes, window_kibibytes;
  };
  for (const Case& given : {Case{WD_FORMAT_FP8_BLOCK, kH100, 1, 24, 64},
                            {WD_FORMAT_FP8_BLOCK, kH200, 2, 48, 96},
                            {WD_FORMAT_BF16, kH100, 1, 32, 64},
                            {WD_FORMAT_BF16, kH200, 1, 48, 96},
                            {WD_FORMAT_MXFP4, kH100, 2, 32, 64},
                            {WD_FORMAT_MXFP4, kH200, 2, 32, 64}}) {
    const ExpertsStep step = dense_step(given.format, 4096, 1536, 128, 8, 8);
    const RingPlan plan = plan_ring(step, given.gpu, {});
    const RingPhase& gate_up = plan.phases[kGateUpPhase];
    EXPECT_EQ(gate_up.tiles, given.tiles);
    const int strips = gate_up.most_strips[0];
    const int row_bytes = gate_up.stage_units[strips - 1][0] * unit_bytes(format_info(given.format).bits);
    EXPECT_EQ(strips * gate_up.box_rows() * row_bytes, given.stage_kibibytes << 10);
    EXPECT_EQ(plan.window_bytes, given.window_kibibytes << 10);
  }
}

TEST(RingPlan, MetadataThatEndsInsideAVectorIsFound) {
  alignas(16) const std::array<uint8_t, 64> scales{};
  std::mt19937 random(5);
  Experts experts = random_step(random, kRingStepColumns).experts;
  experts.down.global_scales = {scales.data(), 4, 0};
  for (const auto& [count, first_expert] : {std::pair{3, 0}, {8, 8}, {9, 8}, {11, 8}}) {
    experts.count = count;
    const RingPhase phase = describe_phase(experts, kDownPhase);
    EXPECT_EQ(phase.first_expert_in_part_vector, first_expert);
    EXPECT_EQ(phase.part_vectors[0][kGlobalScaleField], count == 8 ? nullptr : &scales.at(4 * first_expert));
  }
}

// Two tokens' gate/up blocks would run in two turns, and lose to the ring.
TEST(BurstPlan, ALongAndNarrowLayerBurstsOnlyForOneToken) {
  ExpertsStep step = dense_step(WD_FORMAT_MXFP4, 7168, 256, 256, 8);
  const BurstPlans plans = plan_burst(step, kH100, {}).value_or(BurstPlans{});
  EXPECT_EQ(plans.gate_up.units_ahead, 2);
  EXPECT_EQ(plans.down.warps, step.top_k);
  step.tokens = 2;
  EXPECT_FALSE(plan_burst(step, kH100, {}));
}

TEST(BurstPlan, WhatIsPlannedFitsAndCoversTheLayer) {
  std::mt19937 random(4);
  int planned = 0;
  for (int i = 0; i < 2000; ++i) {
    ExpertsStep step = random_step(random, kRingStepColumns);
    step.tokens = 1;
    const std::optional<BurstPlans> plans = plan_burst(step, kH100, random_ring_tuning(random));
    if (!plans) continue;
    ++planned;
    ASSERT_EQ(format_info(step.experts.format).bits, kBurstBits);
    for (const BurstPlan& plan : {plans->gate_up, plans->down}) {
      ASSERT_LE(plan.shared_bytes, kH100.shared_bytes_per_block);
      ASSERT_LE(plan.warps, kMostBurstSlots * kBurstSlotWarps);
      ASSERT_GE(plan.phase.strips * plan.phase.strip_rows, plan.phase.halves[0].rows);
    }
  }
  EXPECT_GT(planned, 100);
}

}  // namespace
}  // namespace wd
