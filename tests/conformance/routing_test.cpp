// wd_route: every rule against the oracle, and literal values for the arithmetic that the oracle shares.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/fixture.h"

namespace wd::test {
namespace {

WD_SUITE(Routing, each_variant());

using Ids = std::vector<int64_t>;

constexpr wd_scoring kScorings[] = {WD_SCORE_SOFTMAX, WD_SCORE_TOPK_SOFTMAX, WD_SCORE_SIGMOID, WD_SCORE_SQRT_SOFTPLUS};

Ids run_of(int first, int count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

Tokens route_one(const Variant& variant, const Layer& layer, const std::vector<float>& logits, int top_k) {
  Tokens tokens = random_tokens(layer, {.count = 1, .top_k = top_k});
  std::ranges::copy(logits, tokens.logits.row<float>(0));
  Runner(variant, layer).run(tokens);
  return tokens;
}

TEST_P(Routing, ScoresHaveTheirPublishedValues) {
  struct Expected {
    wd_scoring scoring;
    bool renormalize;
    float scale;
    double first, second;
  };
  for (const Expected& want : {Expected{WD_SCORE_SOFTMAX, false, 0, 0.6439142599, 0.2368828181},
                               {WD_SCORE_SOFTMAX, true, 0, 0.7310585786, 0.2689414214},
                               {WD_SCORE_TOPK_SOFTMAX, false, 0, 0.7310585786, 0.2689414214},
                               {WD_SCORE_SIGMOID, false, 0, 0.8807970780, 0.7310585786},
                               {WD_SCORE_SIGMOID, true, 2.5F, 1.3661227579, 1.1338772421},
                               {WD_SCORE_SQRT_SOFTPLUS, false, 0, 1.4583991261, 1.1459763032}}) {
    const Layer layer(
        RouterSpec{.experts = 4, .scoring = want.scoring, .renormalize = want.renormalize, .scale = want.scale});
    const Tokens tokens = route_one(variant(), layer, {0, 2, -1, 1}, 2);
    EXPECT_EQ(tokens.ids_of(0), (Ids{1, 3})) << "scoring " << want.scoring;
    EXPECT_NEAR(tokens.weights.load(0, 0), want.first, 2e-6) << "scoring " << want.scoring;
    EXPECT_NEAR(tokens.weights.load(0, 1), want.second, 2e-6) << "scoring " << want.scoring;
  }
}

TEST_P(Routing, EveryRuleAtAwkwardExpertCounts) {
  for (const auto& [experts, top_k] :
       {std::pair{1, 1}, {7, 7}, {32, 32}, {40, 8}, {60, 4}, {257, 6}, {512, 10}, {896, 16}, {1024, 32}}) {
    for (const wd_scoring scoring : kScorings) {
      const Layer layer(RouterSpec{.experts = experts, .scoring = scoring, .renormalize = experts % 8 == 0});
      const Tokens tokens = random_tokens(layer, {.count = 5, .top_k = top_k});
      for (int rank = 0; rank < top_k; ++rank) tokens.logits.store(0, experts - 1 - rank, 30 - 0.125F * float(rank));
      Runner(variant(), layer).run(tokens);
      expect_pass(compare_routing(layer, tokens, true), describe(layer, tokens));
    }
  }
}

TEST_P(Routing, GroupsWithEveryScore) {
  struct Groups {
    int experts, groups, kept, top_k;
  };
  for (const Groups& shape : {Groups{160, 8, 3, 6},
                              {256, 8, 4, 8},
                              {6, 3, 1, 2},
                              {64, 32, 16, 32},
                              {1024, 32, 5, 32},
                              {1022, 2, 1, 9},
                              {35, 7, 7, 3}}) {
    for (const wd_scoring scoring : {WD_SCORE_SOFTMAX, WD_SCORE_SIGMOID, WD_SCORE_SQRT_SOFTPLUS}) {
      for (const wd_group_score group_score : {WD_GROUP_MAX, WD_GROUP_TOP2_SUM}) {
        const bool biased = scoring != WD_SCORE_SOFTMAX || group_score == WD_GROUP_TOP2_SUM;
        check(Layer(RouterSpec{.experts = shape.experts,
                               .selection_bias = biased,
                               .scoring = scoring,
                               .renormalize = biased,
                               .scale = 2.5F,
                               .groups = shape.groups,
                               .kept_groups = shape.kept,
                               .group_score = group_score}),
              {.count = 20, .top_k = shape.top_k});
      }
    }
  }
}

TEST_P(Routing, ShiftedLogitsGiveTheSameSoftmax) {
  const Runner runner(variant(), Layer(RouterSpec{.experts = 256}));
  const Tokens plain = random_tokens(runner.layer, {.top_k = 8});
  check(runner, plain);
  for (const float shift : {-10.0F, -200.0F, 200.0F}) {
    const Tokens shifted = clone(plain);
    for (int token = 0; token < plain.spec.count; ++token) {
      for (int expert = 0; expert < 256; ++expert) shifted.logits.row<float>(token)[expert] += shift;
    }
    check(runner, shifted);
    EXPECT_EQ(shifted.ids_of(0), plain.ids_of(0)) << "shift " << shift;
  }
}

TEST_P(Routing, SelectionBiasKeepsItsPrecisionAndStaysOutOfTheWeights) {
  const Layer layer(RouterSpec{.experts = 256, .selection_bias = true, .scoring = WD_SCORE_SIGMOID});
  for (int expert = 0; expert < 256; ++expert) layer.selection_bias[expert] = 6.817F + float(expert) * 0.246F / 255;
  const Tokens tokens = route_one(variant(), layer, std::vector<float>(256, 0), 8);
  EXPECT_EQ(tokens.ids_of(0), (Ids{255, 254, 253, 252, 251, 250, 249, 248}));
  EXPECT_EQ(row_of(tokens.weights, 0, 8), std::vector<double>(8, 0.5));
}

// With a bias of -2 every key is negative, so masking a group with 0 would make it win.
TEST_P(Routing, OnlyKeptGroupsAreChosen) {
  std::vector<float> logits(256, -4);
  logits[5] = 9;  // the best single score, in a poor pair
  for (int group = 4; group < 8; ++group) logits[32 * group + 1] = logits[32 * group + 30] = float(group) / 4;
  for (const auto& [score, want] : {std::pair{WD_GROUP_TOP2_SUM, Ids{225, 254, 193, 222, 161, 190, 129, 158}},
                                    {WD_GROUP_MAX, Ids{5, 225, 254, 193, 222, 161, 190, 0}}}) {
    const Layer layer(RouterSpec{.experts = 256,
                                 .selection_bias = true,
                                 .scoring = WD_SCORE_SIGMOID,
                                 .groups = 8,
                                 .kept_groups = 4,
                                 .group_score = score});
    std::fill_n(layer.selection_bias, 256, -2.0F);
    EXPECT_EQ(route_one(variant(), layer, logits, 8).ids_of(0), want) << "group score " << score;
  }
}

TEST_P(Routing, TiesGoToTheLowestId) {
  std::vector<float> zeros(384, 0);
  zeros[2] = -0.0F;
  for (const wd_scoring scoring : kScorings) {
    EXPECT_EQ(route_one(variant(), Layer(RouterSpec{.experts = 384, .scoring = scoring}), zeros, 8).ids_of(0),
              run_of(0, 8));
  }
  const Layer grouped(RouterSpec{.experts = 64, .groups = 16, .kept_groups = 2, .group_score = WD_GROUP_TOP2_SUM});
  EXPECT_EQ(route_one(variant(), grouped, std::vector<float>(64, 1), 8).ids_of(0), run_of(0, 8));
}

// The GPU first drops the experts that k of 32 lanes beat. These rows let few go, or none.
TEST_P(Routing, TheBestMayShareOneLaneOrOneWarp) {
  const Layer layer(RouterSpec{.experts = 1024, .renormalize = true});
  std::vector<float> by_lane(1024);
  std::vector<float> by_warp(1024);
  for (int expert = 0; expert < 1024; ++expert) {
    const int warp = expert / 32;
    by_lane[expert] = float(expert % 32 * 32 + warp) / 64;
    by_warp[expert] = float(-expert) / 64;
  }
  for (const int top_k : {1, 9, 32}) {
    Ids last_lane(top_k);
    for (int slot = 0; slot < top_k; ++slot) last_lane[slot] = 1023 - 32 * slot;
    EXPECT_EQ(route_one(variant(), layer, by_lane, top_k).ids_of(0), last_lane);
    EXPECT_EQ(route_one(variant(), layer, by_warp, top_k).ids_of(0), run_of(0, top_k));
    EXPECT_EQ(route_one(variant(), layer, std::vector<float>(1024, kNan), top_k).ids_of(0), run_of(0, top_k));
  }
}

// Neighbouring floats in the first warp and in later ones, where the GPU favours the first warp only in true ties.
TEST_P(Routing, OneUnitInTheLastPlaceDecides) {
  for (const int experts : {64, 512}) {
    const Layer layer(RouterSpec{.experts = experts, .renormalize = true});
    std::vector<float> logits(experts, 1e30F);
    logits[experts - 1] = logits[33] = logits[20] = std::nextafter(1e30F, kInfinity);
    const Tokens tokens = route_one(variant(), layer, logits, 4);
    EXPECT_EQ(tokens.ids_of(0), (Ids{20, 33, experts - 1, 0}));
    EXPECT_NEAR(tokens.weights.load(0, 2), 1.0 / 3, 1e-6);
  }
}

TEST_P(Routing, OneNanLogitRanksLastAndSpoilsEveryWeight) {
  for (const int experts : {8, 40}) {
    for (int rule = 0; rule < 2 * (WD_SCORE_SPARSEMIXER + 1); ++rule) {
      const Layer layer(
          RouterSpec{.experts = experts, .scoring = static_cast<wd_scoring>(rule / 2), .renormalize = rule % 2 == 1});
      std::vector<float> logits(experts, -1);
      logits[1] = kNan;
      logits[experts - 1] = 3;
      const Tokens tokens = route_one(variant(), layer, logits, 3);
      EXPECT_EQ(tokens.ids_of(0), (Ids{experts - 1, 0, 2}));
      for (int slot = 0; slot < 3; ++slot) {
        EXPECT_TRUE(std::isnan(tokens.weights.load(0, slot))) << experts << " experts, rule " << rule;
      }
    }
  }
}

// 1.75 is near 2, and 1.5 is near only 1.75.
TEST_P(Routing, SparseMixerSharesAWeightWithTheLowerLogitsNearIt) {
  const Layer layer(RouterSpec{.experts = 5, .scoring = WD_SCORE_SPARSEMIXER, .jitter = 0.1F});
  const Tokens tokens = route_one(variant(), layer, {1.5F, 2, -kInfinity, 1.75F, 1.75F}, 2);
  EXPECT_EQ(tokens.ids_of(0), (Ids{1, 3}));
  EXPECT_NEAR(tokens.weights.load(0, 0), 1 / (1 + 2 * std::exp(-0.25)), 2e-6);
  EXPECT_NEAR(tokens.weights.load(0, 1), 1 / (2 + std::exp(-0.25)), 2e-6);
}

TEST_P(Routing, SaturatedScoresStillRankByLogit) {
  const Layer layer(RouterSpec{.experts = 4, .scoring = WD_SCORE_SIGMOID});
  EXPECT_EQ(route_one(variant(), layer, {30, 40, 60, 50}, 2).ids_of(0), (Ids{2, 3}));
  EXPECT_EQ(route_one(variant(), Layer(RouterSpec{.experts = 4}), {-400, 0, -300, -200}, 3).ids_of(0), (Ids{1, 3, 2}));
}

TEST_P(Routing, MaskedExpertsAreNotChosen) {
  const Tokens tokens = route_one(variant(), Layer(RouterSpec{.experts = 4}), {-kInfinity, 1, -kInfinity, 1}, 2);
  EXPECT_EQ(tokens.ids_of(0), (Ids{1, 3}));
  EXPECT_EQ(row_of(tokens.weights, 0, 2), (std::vector<double>{0.5, 0.5}));
}

TEST_P(Routing, NonFiniteRowsGiveValidIdsAndHarmNoOthers) {
  for (const int hidden : {0, 64}) {
    for (const wd_scoring scoring : kScorings) {
      const bool grouped = scoring == WD_SCORE_SIGMOID;
      const Runner runner(variant(), Layer(RouterSpec{.experts = 128,
                                                      .hidden = hidden,
                                                      .selection_bias = grouped,
                                                      .scoring = scoring,
                                                      .groups = grouped ? 8 : 0,
                                                      .kept_groups = grouped ? 2 : 0,
                                                      .group_score = WD_GROUP_TOP2_SUM}));
      const Tokens clean = random_tokens(runner.layer, {.count = 8, .top_k = 8});
      const Tokens dirty = clone(clean);
      for (const auto& [token, value] : {std::pair{5, kNan}, {6, kInfinity}, {7, -kInfinity}}) {
        fill_row(hidden == 0 ? dirty.logits : dirty.x, token, hidden == 0 ? 128 : hidden, value);
      }
      runner.run(clean);
      runner.run(dirty);
      expect_pass(check_ids_valid(dirty, 128), describe(runner.layer, dirty));
      expect_pass(compare_bits(pick(dirty, {0, 1, 2, 3, 4}), clean), describe(runner.layer, dirty));
    }
  }
}

TEST_P(Routing, EveryDtypeAndStrideOfLogitsAndOutputs) {
  const Layer layer(RouterSpec{.experts = 60});
  for (const wd_dtype dtype : {WD_F32, WD_BF16, WD_F16}) {
    const Tokens tokens = random_tokens(layer, {.count = 70,
                                                .top_k = 4,
                                                .ids_dtype = dtype == WD_BF16 ? WD_I64 : WD_I32,
                                                .weights_dtype = dtype,
                                                .logits_dtype = dtype,
                                                .padding = 4,
                                                .offset = 1});
    for (int token = 0; token + 1 < tokens.spec.count; ++token) {
      for (int gap = 60; gap < 64; ++gap) tokens.logits.store(token, gap, 1e30F);
    }
    Runner(variant(), layer).run(tokens);
    expect_pass(compare_routing(layer, tokens, true), dtype_name(dtype));
  }
}

TEST_P(Routing, MatmulInEveryDtypeAndAlignment) {
  for (const wd_dtype weights : {WD_BF16, WD_F16, WD_F32}) {
    for (const wd_dtype x : {WD_BF16, WD_F16, WD_F32}) {
      for (const int padding : {0, 1}) {
        check(Layer(RouterSpec{.experts = 40, .hidden = 264, .dtype = weights, .logit_bias = true, .padding = padding}),
              {.count = 9, .top_k = 4, .x_dtype = x, .padding = padding, .offset = padding});
      }
    }
  }
}

TEST_P(Routing, MatmulAtAwkwardSizes) {
  for (const auto& [experts, hidden] : {std::pair{1, 8}, {7, 24}, {60, 2880}, {129, 7168}, {1024, 72}}) {
    const Layer layer(RouterSpec{.experts = experts, .hidden = hidden, .scoring = WD_SCORE_SIGMOID});
    for (const int count : {1, 5, hidden > 100 ? 17 : 67})
      check(layer, {.count = count, .top_k = std::min(experts, 6)});
  }
}

// The GPU's tiles change with the number of tokens, and its loads with the alignment.
TEST_P(Routing, BitsDependOnNeitherBatchNorAlignment) {
  for (const auto& [experts, hidden] : {std::pair{8, 4096}, {32, 2880}, {128, 2048}, {250, 7168}, {8, 17000}}) {
    const Runner runner(variant(), Layer(RouterSpec{.experts = experts, .hidden = hidden, .renormalize = true}));
    const Tokens all = random_tokens(runner.layer, {.count = 64, .top_k = 4});
    check(runner, all);
    for (const auto& [count, offset] : {std::pair{1, 0}, {3, 1}, {8, 0}, {9, 0}, {17, 0}, {33, 0}, {33, 1}}) {
      const Tokens some =
          random_tokens(runner.layer, {.count = count, .top_k = 4, .padding = offset, .offset = offset});
      for (int token = 0; token < count; ++token) {
        std::copy_n(all.x.row<uint16_t>(63 - token), hidden, some.x.row<uint16_t>(token));
      }
      runner.run(some);
      for (int token = 0; token < count; ++token) {
        ASSERT_EQ(some.ids_of(token), all.ids_of(63 - token)) << describe(runner.layer, some);
        ASSERT_EQ(row_of(some.weights, token, 4), row_of(all.weights, 63 - token, 4)) << describe(runner.layer, some);
      }
    }
  }
}

// 1 + 2^-9 and 1 + 2^-12 both round to 1 in BF16; only the second does in F16.
TEST_P(Routing, LogitsAreRoundedAsAsked) {
  for (const auto& [dtype, want] : {std::pair{WD_F32, Ids{2, 1, 0}}, {WD_F16, Ids{2, 0, 1}}, {WD_BF16, Ids{0, 1, 2}}}) {
    const Layer layer(RouterSpec{.experts = 3, .hidden = 8, .logit_dtype = dtype});
    const Tokens tokens = random_tokens(layer, {.count = 1, .top_k = 3});
    fill_row(tokens.x, 0, 8, 1);
    for (const auto& [expert, extra] : {std::pair{0, 0.0F}, {1, 0x1p-12F}, {2, 0x1p-9F}}) {
      fill_row(layer.router_weights, expert, 8, 0);
      layer.router_weights.store(expert, 0, 1);
      layer.router_weights.store(expert, 7, extra);
    }
    Runner(variant(), layer).run(tokens);
    EXPECT_EQ(tokens.ids_of(0), want) << dtype_name(dtype);
  }
}

TEST_P(Routing, RouterSeesTheInputBeforeItIsRoundedForTheExperts) {
  const Layer layer(RouterSpec{.experts = 2, .hidden = 8});
  for (const wd_dtype dtype : {WD_F16, WD_F32}) {
    const Tokens tokens = random_tokens(layer, {.count = 1, .top_k = 1, .x_dtype = dtype});
    fill_row(tokens.x, 0, 8, 1);
    tokens.x.store(0, 1, 1 + 0x1p-10F);
    for (const int expert : {0, 1}) {
      fill_row(layer.router_weights, expert, 8, 0);
      layer.router_weights.store(expert, expert, 1);
    }
    Runner(variant(), layer).run(tokens);
    EXPECT_EQ(tokens.ids_of(0), Ids{1}) << dtype_name(dtype);
  }
}

}  // namespace
}  // namespace wd::test
