#include "cuda/experts/select.h"

#include <gtest/gtest.h>

#include <array>

#include "cuda/random_step.h"

namespace wd {
namespace {

// The fewest tokens that take the ring, or 0 if none do. Every larger batch must take it too.
int first_on_ring(ExpertsStep step, const char* tuning, bool batch_invariant) {
  int first = 0;
  for (step.tokens = 1; step.tokens <= kMaxChunkTokens; ++step.tokens) {
    const bool ring = prefers_ring(step, parse_tuning(tuning), batch_invariant);
    EXPECT_TRUE(ring || first == 0) << step.tokens;
    if (ring && first == 0) first = step.tokens;
  }
  return first;
}

TEST(Family, ABatchInvariantLayerKeepsOneForAllTokens) {
  std::mt19937 random(3);
  std::array<int, 2> chosen{};
  for (int i = 0; i < 300; ++i) {
    const int first = first_on_ring(random_step(random), "", true);
    ASSERT_LE(first, 1);
    ++chosen.at(first);
  }
  EXPECT_GT(std::min(chosen[0], chosen[1]), 50);
}

TEST(Family, OtherwiseLongStepsTakeTheRing) {
  EXPECT_EQ(first_on_ring(dense_step(WD_FORMAT_FP8_BLOCK, 2048, 512, 512, 10), "", false), 8);
  EXPECT_EQ(first_on_ring(dense_step(WD_FORMAT_FP8_BLOCK, 7168, 256, 256, 8), "", false), 6);
  EXPECT_EQ(first_on_ring(dense_step(WD_FORMAT_BF16, 2048, 192, 128, 8), "", false), 16);
  EXPECT_EQ(first_on_ring(dense_step(WD_FORMAT_BF16, 2048, 512, 1, 1), "", false), 0);
  EXPECT_EQ(first_on_ring(dense_step(WD_FORMAT_MXFP4, 2048, 192, 128, 8), "", false), 1);
}

TEST(Family, LaunchParametersOverrideTheRule) {
  const ExpertsStep step = dense_step(WD_FORMAT_FP8_BLOCK, 2048, 768, 128, 8);
  for (const bool batch_invariant : {false, true}) {
    EXPECT_EQ(first_on_ring(step, "ring_from=3", batch_invariant), 3);
    EXPECT_EQ(first_on_ring(step, "ring_from=40", batch_invariant), 40);
    EXPECT_EQ(first_on_ring(step, "ring_from=3,ring=0", batch_invariant), 0);
    EXPECT_EQ(first_on_ring(step, "ring=1", batch_invariant), 1);
  }
}

}  // namespace
}  // namespace wd
