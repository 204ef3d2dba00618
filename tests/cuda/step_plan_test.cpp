#include <gmock/gmock.h>

#include <array>
#include <random>

#include "cuda/attention/plan.h"
#include "cuda/linear/plan.h"
#include "cuda/random_step.h"
#include "format/formats.h"

namespace wd {
namespace {

uint8_t somewhere = 0;

LinearCall linear_call(wd_format format, int rows, int width, int tokens, bool normed) {
  LinearCall call{};
  call.linear.format = format;
  call.linear.count = 1;
  call.linear.matrices[0].rows = rows;
  call.linear.matrices[0].columns = call.input.width = width;
  call.input.tokens = tokens;
  call.input.x_scale = 1;
  if (normed) call.input.gain.data = &somewhere;
  return call;
}

TEST(LinearPlan, EveryCallFitsEveryCardAndSumsInTheLayersOrder) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int i = 0; i < 6000; ++i) {
    const FormatInfo& format = all_formats()[random() % all_formats().size()];
    LinearCall call =
        linear_call(format.id, up_to(1 << up_to(20)), 8 * up_to(1 << up_to(17)), up_to(1 << up_to(6)), i % 2 == 0);
    const GpuFacts gpu = std::array{kH100, kA100, kL4}[i % 3];
    const LinearPlan plan = plan_linear(call, gpu);
    ASSERT_LE(plan.shared_bytes, gpu.shared_bytes_per_block);
    ASSERT_THAT(plan.warps, testing::AllOf(testing::Ge(plan.summing_warps), testing::Le(kMostLinearWarps)));
    ASSERT_THAT(plan.depth, testing::AllOf(testing::Ge(1), testing::Le(2)));
    ASSERT_LE(plan.group_tokens, std::min(kManyTokens, (plan.many() ? 4 : 2) * plan.warps));
    ASSERT_EQ(plan.groups.divisor, ceil_div<int64_t>(call.input.tokens, plan.group_tokens));
    ASSERT_GE(plan.panels() * plan.panel_tiles * kTileRows, call.linear.outputs());
    call.input.tokens = 1;
    ASSERT_EQ(plan.summing_warps, plan_linear(call, kH100).summing_warps);
  }
}

TEST(LinearPlan, AllOfQkvIsAskedForBeforeTheWait) {
  const LinearPlan plan = plan_linear(linear_call(WD_FORMAT_BF16, 5120, 2048, 1, true), kH100);
  EXPECT_EQ(plan.depth * plan.summing_warps, plan.stages);
  EXPECT_LE(ceil_div(plan.panels(), kH100.multiprocessors) * plan.shared_bytes, kH100.shared_bytes_per_block);
}

TEST(LinearPlan, OnlyARoutersCallTakesItsKernel) {
  EXPECT_TRUE(is_like_logits(linear_call(WD_FORMAT_BF16, 128, 2048, 64, true)));
  EXPECT_FALSE(is_like_logits(linear_call(WD_FORMAT_BF16, 128, 2048, 1, false)));
  EXPECT_FALSE(is_like_logits(linear_call(WD_FORMAT_BF16, 128, kWidestLogitsRow + 8, 1, true)));
  EXPECT_FALSE(is_like_logits(linear_call(WD_FORMAT_BF16, 5120, 2048, 1, true)));
  EXPECT_FALSE(is_like_logits(linear_call(WD_FORMAT_FP8_BLOCK, 128, 2048, 1, true)));
}

TEST(AttentionPlan, SplitsCoverTheKeysAndFitTheWorkspace) {
  std::mt19937 random(2);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int i = 0; i < 6000; ++i) {
    AttentionCall call{};
    Attention& attention = call.attention;
    attention.kv_heads = up_to(1 << up_to(10));
    attention.group = up_to(WD_MAX_HEADS / attention.kv_heads);
    attention.heads = attention.kv_heads * attention.group;
    attention.head_size = 64 * up_to(2);
    attention.window = up_to(1 << up_to(30));
    call.cache.slots = FastDivisor::of(up_to(1 << up_to(30)));
    call.tokens = up_to(1 << up_to(10));
    const bool invariant = i % 2 == 0;
    const AttentionPlan plan = plan_attention(call, invariant);
    const int visible = up_to(std::min(attention.window, call.cache.slots.divisor));
    ASSERT_THAT(plan.splits,
                testing::AllOf(testing::Ge(ceil_div(visible, plan.split_keys(visible))), testing::Le(kMostSplits)));
    const int64_t sequences = plan.splits == 1 ? 0 : std::min<int64_t>(call.tokens, plan.chunk_tokens);
    const size_t bytes = attention_workspace_bytes(attention, call.tokens);
    ASSERT_GE(plan.chunk_tokens, 1);
    ASSERT_LE(sequences * attention.heads * plan.splits * partial_floats(attention.head_size) * sizeof(float), bytes);
    ASSERT_LE(bytes, size_t{5} << 20);
    // Neither the batch nor the cache's size moves a split.
    call.tokens = 1;
    call.cache.slots = FastDivisor::of(visible);
    const int alone = std::min(visible, plan_attention(call, true).split_keys(visible));
    ASSERT_TRUE(!invariant || alone == std::min(visible, plan.split_keys(visible)));
  }
}

}  // namespace
}  // namespace wd
