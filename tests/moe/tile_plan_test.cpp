#include "moe/tile_plan.h"

#include <gmock/gmock.h>

#include <array>
#include <random>

#include "base/error.h"
#include "format/formats.h"
#include "moe/block.h"

namespace wd {
namespace {

constexpr GpuFacts kH100{132, 227 << 10};
constexpr GpuFacts kA100{108, 163 << 10};
constexpr GpuFacts kL4{58, 99 << 10};

Matrix packed(int rows, int columns, int bits) {
  Matrix matrix{};
  matrix.rows = rows;
  matrix.columns = columns;
  matrix.weights.row_stride = int64_t{columns} * bits / 8;
  matrix.weights.expert_stride = rows * matrix.weights.row_stride;
  return matrix;
}

ExpertsStep random_step(std::mt19937& random) {
  const auto from_1_to = [&](int most) { return static_cast<int>(random() % most) + 1; };
  const FormatInfo& format = all_formats()[random() % WD_FORMAT_BF16_PACKED];  // which the tile kernels do not read
  ExpertsStep step{};
  Experts& experts = step.experts;
  experts.count = from_1_to(WD_MAX_EXPERTS);
  experts.hidden = 8 * from_1_to(1 << from_1_to(11));
  experts.intermediate = 8 * from_1_to(1 << from_1_to(11));
  experts.format = format.id;
  experts.gate = experts.up = packed(experts.intermediate, experts.hidden, format.bits);
  experts.down = packed(experts.hidden, experts.intermediate, format.bits);
  step.top_k = from_1_to(WD_MAX_TOP_K);
  step.tokens = std::min(kMaxChunkTokens, kMaxChunkPairs / step.top_k);
  return step;
}

TEST(TilePlan, EveryStepFitsEveryCardAndIsCovered) {
  std::mt19937 random(1);
  for (int i = 0; i < 3000; ++i) {
    const ExpertsStep step = random_step(random);
    const GpuFacts gpu = std::array{kH100, kA100, kL4}[i % 3];
    const TilePlan plan = plan_tiles(step, gpu, {}).value_or(TilePlan{});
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
