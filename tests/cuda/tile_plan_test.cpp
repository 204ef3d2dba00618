#include "cuda/experts/tile/plan.h"

#include <gmock/gmock.h>

#include <array>
#include <random>

#include "base/error.h"
#include "cuda/random_step.h"

namespace wd {
namespace {

TEST(TilePlan, EveryStepFitsEveryCardAndIsCovered) {
  std::mt19937 random(1);
  for (int i = 0; i < 3000; ++i) {
    const ExpertsStep step = random_step(random);
    const GpuFacts gpu = std::array{kH100, kA100, kL4}[i % 3];
    const TilePlan chosen = plan_tiles(step, gpu, {}).value_or(TilePlan{});
    for (const auto* direct : {std::get_if<DirectPlan>(&chosen.gate_up), std::get_if<DirectPlan>(&chosen.down)}) {
      if (direct == nullptr) continue;
      ASSERT_THAT(direct->warps, testing::AllOf(testing::Ge(1), testing::Le(kMaxDirectWarps)));
      ASSERT_LE(direct->shared_bytes, gpu.shared_bytes_per_block);
    }
    const TilePlan plan = plan_tiles(step, gpu, parse_tuning("direct_up=0,direct_down=0")).value_or(TilePlan{});
    const auto& down = std::get<DownPlan>(plan.down);
    for (const StreamPlan& stream : {std::get<GateUpPlan>(plan.gate_up).stream, down.stream}) {
      ASSERT_GE(stream.blocks, 1);
      ASSERT_THAT(stream.warps, testing::AllOf(testing::Ge(1), testing::Le(kMaxTileWarps)));
      ASSERT_LE(stream.shared.bytes, gpu.shared_bytes_per_block);
    }
    ASSERT_LE(down.tile_rows, kTileRows);
    ASSERT_GE(down.parts.divisor * down.part_stages, down.stream.stages);
  }
}

TEST(TilePlan, TheOrderOfSummationDoesNotDependOnTheTokens) {
  const auto order = [](const ExpertsStep& step) {
    const TilePlan plan = plan_tiles(step, kH100, {}).value_or(TilePlan{});
    if (const auto* direct = std::get_if<DirectPlan>(&plan.down)) return direct->segment_stages;
    return std::get<DownPlan>(plan.down).part_stages * std::get<DownPlan>(plan.down).segment_parts;
  };
  std::mt19937 random(2);
  for (int i = 0; i < 300; ++i) {
    ExpertsStep step = random_step(random);
    const auto full = order(step);
    while (--step.tokens > 0) ASSERT_EQ(order(step), full);
  }
}

TEST(TilePlan, ACardWithTooLittleSharedMemoryGetsNoPlan) {
  std::mt19937 random(3);
  EXPECT_FALSE(plan_tiles(random_step(random), {4, 4 << 10}, {}).has_value());
}

TEST(Tuning, ReadsSettings) {
  const Tuning tuning = parse_tuning("warps=3,prefetch=0");
  EXPECT_EQ(tuning.warps, 3);
  EXPECT_EQ(tuning.prefetch, 0);
  EXPECT_FALSE(tuning.down_rows.has_value());
  EXPECT_FALSE(parse_tuning(nullptr).warps.has_value());
}

TEST(Tuning, NamesWhatItRefuses) {
  const auto refused = [](const char* part) { return testing::ThrowsMessage<Error>(testing::HasSubstr(part)); };
  EXPECT_THAT([] { parse_tuning("speed=11"); }, refused("'speed'"));
  EXPECT_THAT([] { parse_tuning("warps=99"); }, refused("warps is '99'"));
  EXPECT_THAT([] { parse_tuning("warps=2x"); }, refused("warps is '2x'"));
  EXPECT_THAT([] { parse_tuning("prefetch"); }, refused("prefetch is ''"));
}

}  // namespace
}  // namespace wd
