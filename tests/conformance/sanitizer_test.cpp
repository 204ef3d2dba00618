// The cases that `make sanitize-gpu` runs: every kernel and format in few launches, with each buffer its own
// allocation.
#include "support/fixture.h"

namespace wd::test {
namespace {

WD_SUITE(Sanitizer, each_format());
WD_SUITE(SanitizerOnce, each_variant());

// Several stages with a tail, several parts of down, and more pairs on one expert than a tile or a batch holds.
TEST_P(Sanitizer, CrowdedExpert) {
  const Layer layer(
      ExpertsSpec{.format = format(), .experts = 3, .hidden = 288, .intermediate = 8, .bias_dtype = WD_BF16});
  const Tokens tokens = random_tokens(layer, {.count = 2, .top_k = 19});
  tokens.set_ids(0, std::vector<int64_t>(19, 2));
  tokens.set_ids(1, {2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, -1, 0, 3, 1});
  check(Runner(variant(), layer, Fence::kExact), tokens);
}

TEST_P(Sanitizer, UngatedSliceWithNarrowRows) {
  const TestExperts whole = random_experts(
      {.format = format(), .experts = 2, .hidden = 24, .intermediate = 512, .activation = WD_RELU2, .padding = 4});
  const int first = width_for(format(), 232);
  check(Layer(neuron_shard(whole, first, 512 - first)), {.count = 1}, Fence::kExact);
}

// Widths that the ring and burst kernels take, with a part unit and a part band.
TEST_P(Sanitizer, WholeSteps) {
  const Layer layer(
      ExpertsSpec{.format = format(), .experts = 3, .hidden = 672, .intermediate = 96, .bias_dtype = WD_BF16});
  for (const int count : {1, 20, 32, 80}) check(layer, {.count = count, .top_k = 2}, Fence::kExact);
  check(Layer(ExpertsSpec{.format = format(), .experts = 2, .hidden = 32, .intermediate = 288}), {.count = 1},
        Fence::kExact);
}

// The grouped kernels' widest loop, and an expert with several groups.
TEST_P(SanitizerOnce, HundredsOfPairsOnOneExpert) {
  check(Layer(ExpertsSpec{.experts = 1, .hidden = 328, .intermediate = 72}), {.count = 62, .top_k = 8}, Fence::kExact);
}

// Lone warps take the down strips of small groups, and warpgroups those of the others.
TEST_P(Sanitizer, WholeStepsOfShortRows) {
  const Layer layer(
      ExpertsSpec{.format = format(), .experts = 5, .hidden = 96, .intermediate = 96, .bias_dtype = WD_BF16});
  check(layer, {.count = 16, .top_k = 2}, Fence::kExact);
}

// The ring and burst kernels fetch scales and biases in vectors of 16 bytes. Every expert is chosen.
TEST_P(Sanitizer, MetadataThatEndsInsideAVector) {
  for (const wd_dtype scale_dtype : {WD_BF16, WD_E8M0}) {
    const Layer layer(ExpertsSpec{.format = format(),
                                  .experts = 3,
                                  .hidden = 160,
                                  .intermediate = 32,
                                  .scale_dtype = scale_dtype,
                                  .global_scales = true,
                                  .bias_dtype = WD_BF16,
                                  .layout = Layout::kInterleaved,
                                  .offset = 16});
    for (const int count : {1, 3}) {
      const Tokens tokens = random_tokens(layer, {.count = count, .top_k = 3});
      tokens.set_ids(0, {0, 1, 2});
      check(Runner(variant(), layer, Fence::kExact), tokens);
    }
  }
}

TEST_P(SanitizerOnce, BlockInEachDtypeAndAlignment) {
  for (const auto& [dtype, offset] : {std::pair{WD_BF16, 0}, {WD_BF16, 1}, {WD_F32, 0}}) {
    check(whole_block({.experts = 7, .hidden = 40, .intermediate = 16}, WD_FORMAT_BF16),
          {.count = 3, .x_dtype = dtype, .offset = offset}, Fence::kExact);
  }
}

TEST_P(SanitizerOnce, GroupsAndAwkwardExpertCounts) {
  for (const int experts : {1, 7, 40, 60, 128, 300}) {
    const bool grouped = experts >= 40;
    check(Layer(RouterSpec{.experts = experts,
                           .selection_bias = true,
                           .groups = grouped ? 4 : 0,
                           .kept_groups = grouped ? 2 : 0,
                           .group_score = WD_GROUP_TOP2_SUM}),
          {.top_k = grouped ? 4 : 1}, Fence::kExact);
  }
}

TEST_P(SanitizerOnce, RouterWithPartTilesAndSlices) {
  for (const auto& [experts, hidden] : {std::pair{40, 328}, {530, 1096}}) {
    const Layer layer(RouterSpec{.experts = experts, .hidden = hidden, .logit_bias = true, .renormalize = true});
    for (const int count : {9, 35}) check(layer, {.count = count}, Fence::kExact);
  }
}

// More tiles than multiprocessors, so that blocks reuse their shared memory.
TEST_P(SanitizerOnce, SeveralRoundsOfTiles) {
  check(Layer(ExpertsSpec{.experts = 2, .hidden = 4400, .intermediate = 8}), {.count = 1}, Fence::kExact);
  check(Layer(ExpertsSpec{.experts = 4, .hidden = 136, .intermediate = 4400}), {.count = 1, .top_k = 4}, Fence::kExact);
}

}  // namespace
}  // namespace wd::test
