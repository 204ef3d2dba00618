// Router, routed experts and shared expert in one call.
#include "support/fixture.h"

namespace wd::test {
namespace {

WD_SUITE(Blocks, each_format());
WD_SUITE(Families, each_variant());

constexpr int kHidden = 136;

Layer gated_block(wd_format routed, wd_format shared) {
  return whole_block({.format = routed, .experts = 12, .hidden = kHidden, .intermediate = 40}, shared);
}

TEST_P(Blocks, SharedExpertHasItsOwnFormatAndWidth) {
  for (const int count : {1, 9, 70}) {
    check(gated_block(count == 9 ? format() : WD_FORMAT_MXFP4, format()), {.count = count, .top_k = 3});
  }
}

TEST_P(Families, EveryTokenCountGivesTheSameBits) {
  check_invariance(gated_block(WD_FORMAT_FP8_BLOCK, WD_FORMAT_BF16), {.count = 65, .top_k = 3, .y_dtype = WD_F32},
                   up_to(65));
}

TEST_P(Families, RoutingNeedNotBeReturned) {
  const Runner runner(variant(), gated_block(WD_FORMAT_BF16, WD_FORMAT_BF16));
  const Tokens returned = random_tokens(runner.layer, {.count = 70, .top_k = 3});
  check(runner, returned);
  for (const int dropped : {1, 2, 3}) {
    Tokens tokens = random_tokens(runner.layer, returned.spec);
    if ((dropped & 1) != 0) tokens.ids.data = nullptr;
    if ((dropped & 2) != 0) tokens.weights.data = nullptr;
    runner.run(tokens);
    expect_pass(compare_bits(tokens, returned), text("null outputs ", dropped));
  }
}

TEST_P(Families, DeepSeekV3) {
  Layer layer(ExpertsSpec{.format = WD_FORMAT_FP8_BLOCK, .experts = 256, .hidden = kHidden, .intermediate = 16});
  layer.add_router({.experts = 256,
                    .hidden = kHidden,
                    .selection_bias = true,
                    .scoring = WD_SCORE_SIGMOID,
                    .renormalize = true,
                    .scale = 2.5F,
                    .groups = 8,
                    .kept_groups = 4,
                    .group_score = WD_GROUP_TOP2_SUM});
  layer.add_shared(random_experts({.format = WD_FORMAT_FP8_BLOCK, .experts = 1, .hidden = kHidden, .seed = 2}));
  const Tokens tokens = check(layer, {.count = 9, .top_k = 8});
  double total = 0;
  for (const double weight : row_of(tokens.weights, 8, 8)) total += weight;
  EXPECT_NEAR(total, 2.5, 1e-5);
}

TEST_P(Families, DeepSeekV4) {
  Layer layer(ExpertsSpec{.format = WD_FORMAT_MXFP4, .hidden = kHidden, .limit = 1});
  layer.add_router({.hidden = kHidden,
                    .selection_bias = true,
                    .scoring = WD_SCORE_SQRT_SOFTPLUS,
                    .renormalize = true,
                    .scale = 1.5F});
  layer.add_shared(random_experts(
      {.format = WD_FORMAT_FP8_BLOCK, .experts = 1, .hidden = kHidden, .scale_dtype = WD_E8M0, .limit = 1}));
  check(layer, {.count = 5, .top_k = 6});
}

TEST_P(Families, GptOss) {
  Layer layer(ExpertsSpec{.format = WD_FORMAT_MXFP4,
                          .experts = 32,
                          .hidden = 96,
                          .intermediate = 96,
                          .bias_dtype = WD_BF16,
                          .alpha = 1.702F,
                          .beta = 1,
                          .limit = 1.5F,
                          .layout = Layout::kInterleaved});
  layer.add_router({.experts = 32, .hidden = 96, .logit_bias = true, .scoring = WD_SCORE_TOPK_SOFTMAX});
  check(layer, {.count = 9, .top_k = 4});
}

TEST_P(Families, Llama4) {
  Layer layer(ExpertsSpec{.hidden = kHidden, .weight_on_input = true});
  layer.add_router({.hidden = kHidden, .scoring = WD_SCORE_SIGMOID});
  layer.add_shared(random_experts({.experts = 1, .hidden = kHidden, .seed = 2}));
  check(layer, {.count = 9, .top_k = 1});
}

TEST_P(Families, Nemotron) {
  Layer layer(ExpertsSpec{.format = WD_FORMAT_NVFP4, .experts = 32, .hidden = 64, .activation = WD_RELU2});
  layer.add_router({.experts = 32, .selection_bias = true, .scoring = WD_SCORE_SIGMOID, .renormalize = true});
  layer.add_shared(random_experts({.experts = 1, .hidden = 64, .intermediate = 264, .activation = WD_RELU2}));
  check(layer, {.count = 5, .top_k = 22});
}

TEST_P(Families, SharedGateInEveryDtype) {
  for (const wd_dtype dtype : {WD_BF16, WD_F16, WD_F32}) {
    Layer layer(ExpertsSpec{.hidden = kHidden});
    layer.add_shared(random_experts({.experts = 1, .hidden = kHidden, .bias_dtype = dtype, .seed = 2}));
    layer.add_shared_gate(dtype);
    check(layer, {.count = 5, .x_dtype = dtype, .y_dtype = dtype});
  }
}

// On the GPU a BF16 gate is one more row of the router's matmul.
TEST_P(Families, SharedGateBesideTheRouter) {
  for (const auto& [experts, hidden] : {std::pair{5, 72}, {32, 1032}, {48, 2048}}) {
    for (const wd_dtype dtype : {WD_BF16, WD_F32}) {
      Layer layer(ExpertsSpec{.experts = experts, .hidden = hidden, .intermediate = 8});
      layer.add_router({.experts = experts, .hidden = hidden, .logit_bias = true});
      layer.add_shared(random_experts({.experts = 1, .hidden = hidden, .intermediate = 16, .seed = 2}));
      layer.add_shared_gate(dtype);
      for (const int count : {1, 43}) check(layer, {.count = count, .y_dtype = WD_F32});
    }
  }
}

TEST_P(Families, SharedExpertServesTokensWithNoRoutedOne) {
  Layer layer(ExpertsSpec{});
  layer.add_shared(random_experts({.experts = 1, .seed = 2}));
  const Tokens tokens = random_tokens(layer, {});
  for (int token = 0; token < tokens.spec.count; ++token) tokens.set_ids(token, {-1, -1});
  check(Runner(variant(), layer), tokens);
}

TEST_P(Families, RouterChoosesAmongGlobalIds) {
  Layer layer(ExpertsSpec{.experts = 3});
  layer.add_expert_map({-1, 2, -1, 0, -1, -1, 1});
  layer.add_router({.experts = 7, .hidden = 256});
  check(layer, {.count = 9, .top_k = 3});
}

}  // namespace
}  // namespace wd::test
