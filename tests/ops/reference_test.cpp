// The oracle against values worked out from the published formulas.
#include "ops/moe/reference.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "ops/moe/validate.h"
#include "support/layer.h"

namespace wd::test {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;

constexpr double kSiluTwoTimesMinusThree = -5.284782467867294;

struct Checked {
  Block block;
  Batch batch;
};

Checked checked(const Layer& layer, const Tokens& tokens) {
  const LayerView view(layer, in_place);
  const wd_batch given = tokens.view(in_place);
  const Block block = checked_block(&view.block);
  return {block, checked_batch(&given, block)};
}

// With x[0] = 1, expert e has one neuron with gate 2 and up -3, which it writes to output e.
TestExperts one_neuron_each(ExpertsSpec spec) {
  spec.hidden = spec.intermediate = 8;
  TestExperts experts = zero_experts(spec);
  for (int expert = 0; expert < spec.experts; ++expert) {
    for (const auto& [matrix, value] : {std::pair{experts.gate, 2.0F}, {experts.up, -3.0F}}) {
      if (spec.format == WD_FORMAT_BF16_PACKED) {
        matrix.set_exceptions(expert, 3, {{0, float_to_bf16(value)}});
      } else {
        matrix.set_code(expert, 3, 0, code_of(spec.format, value));
      }
    }
    experts.down.set_code(expert, expert, 3, code_of(spec.format, 1));
  }
  return experts;
}

std::vector<double> output(const Layer& layer, const std::vector<int64_t>& ids, float weight) {
  const Tokens tokens = random_tokens(layer, {.count = 1, .top_k = static_cast<int>(ids.size())});
  tokens.x.store(0, 0, 1);
  tokens.set_ids(0, ids);
  fill_row(tokens.weights, 0, tokens.spec.top_k, weight);
  const auto [block, batch] = checked(layer, tokens);
  return reference_output(block, batch, 0);
}

ReferenceRouting route(const Layer& layer, const std::vector<float>& logits, int top_k) {
  const Tokens tokens = random_tokens(layer, {.count = 1, .top_k = top_k});
  std::ranges::copy(logits, tokens.logits.row<float>(0));
  const auto [block, batch] = checked(layer, tokens);
  return reference_route(block.router.value(), batch, 0);
}

TEST(Reference, RoundsNothingInAnyFormat) {
  for (const FormatInfo& format : all_formats()) {
    std::vector<double> y = output(Layer(one_neuron_each({.format = format.id})), {5, -1, 2, 5, 8}, 0.5F);
    y.resize(8);  // packed BF16 has wider rows
    EXPECT_THAT(y, ElementsAre(0, 0, DoubleNear(kSiluTwoTimesMinusThree / 2, 1e-14), 0, 0,
                               DoubleNear(kSiluTwoTimesMinusThree, 1e-14), 0, 0))
        << format.name;
  }
}

TEST(Reference, WeightOnInputGoesThroughTheActivation) {
  EXPECT_NEAR(output(Layer(one_neuron_each({.weight_on_input = true})), {0}, 0.5F)[0], -1.0965878679450074, 1e-14);
}

TEST(Reference, DownBiasIsWeightedAndSkippedWithItsExpert) {
  const TestExperts experts = one_neuron_each({.bias_dtype = WD_F32});
  for (int expert = 0; expert < 8; ++expert) experts.down.set_bias(expert, 7, 3);
  EXPECT_EQ(output(Layer(experts), {0, -1}, 0.25F)[7], 0.75);
}

TEST(Reference, SharedExpertTakesItsGateAndNoRoutingWeight) {
  Layer layer(one_neuron_each({}));
  layer.add_shared(one_neuron_each({.experts = 1}));
  EXPECT_NEAR(output(layer, {1}, 2.5F)[0], kSiluTwoTimesMinusThree, 1e-14);
  layer.add_shared_gate(WD_F32);
  fill_row(layer.shared_gate, 0, 8, 0);
  layer.shared_gate.store(0, 0, 1);
  EXPECT_NEAR(output(layer, {1}, 2.5F)[0], 0.7310585786300049 * kSiluTwoTimesMinusThree, 1e-14);
}

TEST(Reference, RoutingIsBestFirstAndGivesItsMargin) {
  const ReferenceRouting routing = route(Layer(RouterSpec{.experts = 4}), {0.75F, 2, -1, 1}, 2);
  EXPECT_THAT(routing.ids, ElementsAre(1, 3));
  EXPECT_NEAR(routing.weights[0] / routing.weights[1], 2.718281828459045, 1e-14);
  EXPECT_EQ(routing.margin, 0.25);
}

TEST(Reference, SortsStably) {
  const ReferenceRouting routing = route(Layer(RouterSpec{.experts = 384}), std::vector<float>(384, 0), 4);
  EXPECT_THAT(routing.ids, ElementsAre(0, 1, 2, 3));
  EXPECT_EQ(routing.margin, 0);
}

TEST(Reference, MarginCountsTheClosestGroup) {
  const Layer layer(RouterSpec{.experts = 4, .groups = 2, .kept_groups = 1});
  const ReferenceRouting routing = route(layer, {4.875F, 4, -9, 5}, 2);
  EXPECT_THAT(routing.ids, ElementsAre(3, 2));
  EXPECT_EQ(routing.margin, 0.125);
}

}  // namespace
}  // namespace wd::test
