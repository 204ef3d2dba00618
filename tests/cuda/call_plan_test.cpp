#include <gmock/gmock.h>

#include <array>
#include <string>

#include "cuda/plan.h"
#include "cuda/random_step.h"

namespace wd {
namespace {

using testing::HasSubstr;

Wishes tuned(const char* tuning, wd_kernel kernel = WD_KERNEL_AUTO, bool batch_invariant = false) {
  return {kernel, batch_invariant, parse_tuning(tuning)};
}

CallPlan plan_for(const Block& block, int64_t tokens, int top_k, const Wishes& wishes, const GpuFacts& gpu = kH100,
                  int64_t sized_for = INT32_MAX) {
  const size_t bytes = most_workspace_bytes(block, std::min(tokens, sized_for), top_k);
  const CallPlan plan = plan_call({block, tokens, top_k, bytes, [&](const ExpertsStep&) { return wishes; }}, gpu);
  EXPECT_LE(plan.workspace_bytes, bytes);
  return plan;
}

Block block_of(const ExpertsStep& step) { return {.experts = step.experts}; }

// The fewest tokens that take the ring, or 0 if none do. Every larger decode batch must take it too.
int first_on_ring(ExpertsStep step, const Wishes& wishes) {
  int first = 0;
  for (step.tokens = 1; step.tokens <= decode_chunk_tokens(step.top_k); ++step.tokens) {
    const bool ring = plan_experts(step, kH100, wishes).design() == Design::kRing;
    EXPECT_TRUE(ring || first == 0) << step.tokens;
    if (ring && first == 0) first = step.tokens;
  }
  return first;
}

TEST(CallPlan, ABatchInvariantLayerKeepsOneDesignForAllTokens) {
  std::mt19937 random(3);
  std::array<int, kDesignNames.size()> chosen{};
  for (int i = 0; i < 400; ++i) {
    const ExpertsStep step = random_step(random, kRingStepColumns);
    Wishes wishes = tuned("", i % 4 == 0 ? WD_KERNEL_AUTO : WD_KERNEL_TILE, true);
    const Design alone = plan_for(block_of(step), 1, step.top_k, wishes).chunk.of(ExpertSet::kRouted).design();
    ++chosen.at(static_cast<size_t>(alone));
    for (const int tokens : {7, 64, 65, 8192, 20001}) {
      wishes.tuning.design = static_cast<Design>(tokens % 4);
      const CallPlan plan = plan_for(block_of(step), tokens, step.top_k, wishes);
      ASSERT_EQ(plan.chunk.of(ExpertSet::kRouted).design(), alone) << tokens;
      ASSERT_EQ(plan.last_chunk.value_or(plan.chunk).of(ExpertSet::kRouted).design(), alone) << tokens;
    }
  }
  EXPECT_GT(std::min({chosen[1], chosen[2], chosen[3]}), 50);
}

TEST(CallPlan, OtherwiseLongStepsTakeTheRing) {
  EXPECT_EQ(first_on_ring(dense_step(WD_FORMAT_FP8_BLOCK, 2048, 512, 512, 10), {}), 8);
  EXPECT_EQ(first_on_ring(dense_step(WD_FORMAT_FP8_BLOCK, 7168, 256, 256, 8), {}), 6);
  EXPECT_EQ(first_on_ring(dense_step(WD_FORMAT_BF16, 2048, 192, 128, 8), {}), 16);
  EXPECT_EQ(first_on_ring(dense_step(WD_FORMAT_BF16, 2048, 512, 1, 1), {}), 0);
  EXPECT_EQ(first_on_ring(dense_step(WD_FORMAT_MXFP4, 2048, 192, 128, 8), {}), 1);
}

TEST(CallPlan, TheRingGoesOnWhileExpertsHaveFewPairs) {
  const auto last_on_ring = [](const ExpertsStep& step, const Wishes& wishes = {}, const GpuFacts& gpu = kH100) {
    int tokens = 65;
    while (plan_for(block_of(step), tokens, step.top_k, wishes, gpu).chunk.of(ExpertSet::kRouted).design() ==
           Design::kRing)
      ++tokens;
    return tokens - 1;
  };
  const ExpertsStep qwen = dense_step(WD_FORMAT_FP8_BLOCK, 2048, 768, 128, 8);
  EXPECT_EQ(last_on_ring(qwen), 112);
  EXPECT_EQ(last_on_ring(dense_step(WD_FORMAT_MXFP4, 2048, 768, 128, 8)), 64);
  EXPECT_EQ(last_on_ring(dense_step(WD_FORMAT_INT4, 2048, 768, 128, 8)), 272);
  EXPECT_EQ(last_on_ring(dense_step(WD_FORMAT_MXFP4, 4096, 14336, 8, 2)), 96);
  EXPECT_EQ(last_on_ring(dense_step(WD_FORMAT_MXFP4, 2048, 512, 512, 10)), 204);
  EXPECT_EQ(last_on_ring(qwen, tuned("", WD_KERNEL_AUTO, true)), 64);
  EXPECT_EQ(last_on_ring(qwen, tuned("ring=0")), 64);
  EXPECT_EQ(last_on_ring(qwen, {}, kA100), 64);
}

TEST(CallPlan, LaunchParametersAndTheTableOverrideTheRule) {
  const ExpertsStep step = dense_step(WD_FORMAT_FP8_BLOCK, 2048, 768, 128, 8);
  for (const bool batch_invariant : {false, true}) {
    EXPECT_EQ(first_on_ring(step, tuned("ring_from=3", WD_KERNEL_AUTO, batch_invariant)), 3);
    EXPECT_EQ(first_on_ring(step, tuned("ring_from=40", WD_KERNEL_AUTO, batch_invariant)), 40);
    EXPECT_EQ(first_on_ring(step, tuned("ring_from=3,ring=0", WD_KERNEL_AUTO, batch_invariant)), 0);
    EXPECT_EQ(first_on_ring(step, tuned("ring=1", WD_KERNEL_AUTO, batch_invariant)), 1);
  }
  for (const Design design : {Design::kScalar, Design::kTile, Design::kRing, Design::kGrouped}) {
    EXPECT_EQ(plan_experts(step, kH100, {.tuning = {.design = design}}).design(), design);
  }
  EXPECT_EQ(plan_experts(step, kH100, {WD_KERNEL_TILE, false, {.design = Design::kGrouped}}).design(), Design::kTile);
}

TEST(CallPlan, SaysWhichWishItCannotMeet) {
  const ExpertsStep step = dense_step(WD_FORMAT_FP8_BLOCK, 2048, 768, 128, 8);
  const auto outcome = [](const ExpertsStep& of, const GpuFacts& gpu, const char* tuning) {
    const ExpertsPlan plan = plan_experts(of, gpu, tuned(tuning));
    return std::string(plan.name()) + (plan.unmet == nullptr ? "" : std::string(": ") + plan.unmet);
  };
  GpuFacts confined = kH100;
  confined.cooperative = false;
  GpuFacts consumer_blackwell = kH100;
  consumer_blackwell.code_version = 120;
  EXPECT_EQ(outcome(step, kH100, ""), "tile/direct");
  EXPECT_EQ(outcome(step, kH100, "ring=1"), "ring/whole");
  EXPECT_EQ(outcome(step, confined, "ring=1"), "ring/split");
  EXPECT_THAT(outcome(step, consumer_blackwell, "ring=1"), HasSubstr("tile/direct: the ring is not in the code"));
  EXPECT_THAT(outcome(step, kH100, "ring=1,burst=1"), HasSubstr("ring/whole: the burst kernels take only"));
  EXPECT_THAT(outcome(dense_step(WD_FORMAT_BF16, 2048, 776, 8, 2), kH100, "ring=1"), HasSubstr("multiples of 32"));
  EXPECT_THAT(outcome(dense_step(WD_FORMAT_BF16, 16384, 64, 8, 2), kH100, "direct_up=1"),
              HasSubstr(": the direct kernels"));
}

TEST(CallPlan, ChunksAreAsLargeAsTheDesignAndTheWorkspaceAllow) {
  const Block qwen = block_of(dense_step(WD_FORMAT_BF16, 2048, 768, 128, 8));
  EXPECT_EQ(plan_for(qwen, 8192, 8, {}).chunk.tokens, 8192);
  EXPECT_EQ(plan_for(qwen, 8193, 8, {}).chunk.tokens, 4097);
  EXPECT_EQ(plan_for(qwen, 256, 8, {}, kH100, 64).chunk.tokens, 64);
  EXPECT_EQ(plan_for(qwen, 129, 8, tuned("", WD_KERNEL_TILE)).chunk.tokens, 64);
  EXPECT_EQ(plan_for(qwen, 64, 22, tuned("", WD_KERNEL_TILE)).chunk.tokens, 46);
  EXPECT_EQ(plan_for(qwen, 1024, 8, tuned("ring=1")).chunk.tokens, 512);

  Block deepseek = block_of(dense_step(WD_FORMAT_FP8_BLOCK, 7168, 2048, 256, 8));
  deepseek.shared = dense_step(WD_FORMAT_FP8_BLOCK, 7168, 2048, 1, 1).experts;
  deepseek.router = Router{.experts = 256, .hidden = 7168};
  EXPECT_LT(most_workspace_bytes(deepseek, INT32_MAX, 8), size_t{1} << 30);
  EXPECT_GE(plan_for(deepseek, 8192, 8, {}).chunk.tokens, 2048);
}

TEST(CallPlan, EveryLargeBatchHasOneDesignOnEveryCardAndFitsItsWorkspace) {
  std::mt19937 random(4);
  const std::array<uint8_t, 1> bias{};
  for (int i = 0; i < 1500; ++i) {
    ExpertsStep step = random_step(random);
    if (i % 2 == 0) step.experts.up.bias.data = step.experts.down.bias.data = bias.data();
    const GpuFacts gpu = std::array{kH100, kA100, kL4}.at(i % 3);
    const int64_t tokens = 65 + static_cast<int64_t>(random() % (2 << random() % 15));
    const CallPlan plan = plan_for(block_of(step), tokens, step.top_k, {}, gpu, i % 5 == 0 ? 64 : tokens);
    const Design design = plan.chunk.of(ExpertSet::kRouted).design();
    ASSERT_EQ(plan.last_chunk.value_or(plan.chunk).of(ExpertSet::kRouted).design(), design);
    ASSERT_EQ(plan_for(block_of(step), tokens, step.top_k, {}, gpu).chunk.of(ExpertSet::kRouted).design(), design);
    if (design == Design::kRing) continue;
    const auto& grouped = std::get<GroupedPlan>(plan.chunk.of(ExpertSet::kRouted).kernels);
    ASSERT_LE(grouped.layout.shared_bytes(), gpu.shared_bytes_per_block);
    for (const GroupedPhase& phase : {grouped.gate_up, grouped.down.slab(0, grouped.slab_columns)}) {
      ASSERT_GE(phase.task_tiles * phase.group_tasks.divisor, phase.end_tile);
    }
  }
}

TEST(GroupedPlan, EachColumnOfAStepHasOnePlaceInIt) {
  for (const FormatInfo& format : all_formats()) {
    for (int column = 64; column < 96; ++column) {
      EXPECT_EQ(place_of_column(format.bits, column) / kGroupedStepColumns, 2) << format.name;
      EXPECT_EQ(column_at_place(format.bits, place_of_column(format.bits, column)), column) << format.name;
    }
  }
}

TEST(GroupedPlan, StripesAreForOutputsThatLeaveL2AndThatTheSumKeepsUpWith) {
  const Block deepseek = block_of(dense_step(WD_FORMAT_FP8_BLOCK, 7168, 256, 256, 8));
  const auto plan = [&](int tokens, const GpuFacts& gpu) {
    const CallPlan call = plan_for(deepseek, tokens, 8, tuned("", WD_KERNEL_GROUPED), gpu);
    return std::get<GroupedPlan>(call.chunk.of(ExpertSet::kRouted).kernels);
  };
  EXPECT_EQ(plan(64, kH100).stripe_tasks, 0);
  EXPECT_EQ(plan(256, kH100).stripe_tasks, 2);
  EXPECT_EQ(plan(512, kH100).stripe_tasks, 1);
  EXPECT_EQ(plan(1024, kH100).stripe_tasks, 0);
  EXPECT_EQ(plan(512, kA100).stripe_tasks, 0);
  EXPECT_LE(plan(512, kH100).layout.shared_bytes(), kH100.shared_bytes_per_block - 2048);
}

TEST(GroupedPlan, AStageOfInputsHoldsWholeTurnsOrHalfOfOne) {
  for (const FormatInfo& format : all_formats()) {
    for (const auto& [code_version, narrow] : {std::pair{80, false}, {90, false}, {90, true}}) {
      const GroupedLoop loop =
          GroupedLoop::of(format.bits, format.span, format.scale_dtype, code_version).narrowed(narrow);
      for (int width = kGroupWidthStep; width <= loop.most_pairs(); width += kGroupWidthStep) {
        const int stage = loop.input_stage_columns(width);
        const int turn = loop.turn_columns(width);
        EXPECT_TRUE(stage % turn == 0 || 2 * stage == turn) << format.name << " " << width;
        EXPECT_EQ(stage % std::max(loop.run_columns(width), kSwizzleColumns), 0) << format.name << " " << width;
        EXPECT_LE(2 * width * stage, loop.input_stage_bytes()) << format.name << " " << width;
      }
    }
  }
}

}  // namespace
}  // namespace wd
