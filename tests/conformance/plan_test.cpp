// What a call says of its plan, and how the workspace cuts a large batch. Every other test checks its plan as it runs.
#include <gmock/gmock.h>

#include "support/fixture.h"

namespace wd::test {
namespace {

using testing::HasSubstr;

WD_SUITE(Plans, each_variant());

// So no variant passes the suite without ever running its own kernels.
TEST_P(Plans, OnlyTheCardKeepsAVariantFromAPlainLayer) {
  const Runner runner(variant(), Layer(ExpertsSpec{}));
  const wd_plan plan = Call(runner, random_tokens(runner.layer, {})).plan();
  if (plan.unmet != nullptr) {
    EXPECT_THAT(plan.unmet, testing::AnyOf(HasSubstr("this GPU"), HasSubstr("shared memory")));
  }
  EXPECT_EQ(plan.shared_name, nullptr);
  EXPECT_EQ(plan.chunk_tokens, TokensSpec{}.count);
}

TEST_P(Plans, ACallStaysWithinTheBytesThatItsPlanNames) {
  const Runner runner(variant(), whole_block({.format = WD_FORMAT_MXFP4}, WD_FORMAT_BF16));
  for (const int count : {1, 20, 130}) {
    const Call call(runner, random_tokens(runner.layer, {.count = count, .x_dtype = WD_F32}));
    const size_t used = call.plan().workspace_bytes;
    ASSERT_LE(used, call.workspace.size());
    call.launch();
    call.finish();
    EXPECT_THAT(call.workspace.read(used, call.workspace.size() - used), testing::Each(kPoison));
  }
}

TEST_P(Plans, TheWorkspaceFor64TokensServesAnyBatchWithTheSameBits) {
  const Runner runner(variant(), whole_block({.hidden = 64, .intermediate = 64}, WD_FORMAT_FP8_BLOCK));
  const Tokens want = random_tokens(runner.layer, {.count = 331, .y_dtype = WD_F32});
  Call call(runner, clone(want));
  check(runner, want);
  const Region workspace(variant().device, runner.workspace_bytes(64, 2), Fence::kBands);
  call.context.workspace = workspace.data();
  call.context.workspace_bytes = workspace.size() - 1;
  EXPECT_EQ(call.try_launch(), WD_INVALID_ARGUMENT);
  call.context.workspace_bytes = workspace.size();
  EXPECT_LT(call.plan().chunk_tokens, 331);
  call.launch();
  call.finish();
  expect_pass(compare_bits(call.tokens, want), call.description());
  EXPECT_NO_THROW(static_cast<void>(workspace.contents()));
}

}  // namespace
}  // namespace wd::test
