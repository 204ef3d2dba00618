// Random layers for the ring and grouped designs, which have the most ways through their code. On a card without the
// ring, its tests run the tile kernels.
#include <gmock/gmock.h>

#include <array>
#include <numeric>

#include "cuda/experts/tuning.h"
#include "support/fixture.h"
#include "support/random.h"

namespace wd::test {
namespace {

std::vector<Variant> only(std::string_view name) {
  std::vector<Variant> list = variants_on(WD_DEVICE_CUDA);
  std::erase_if(list, [&](const Variant& variant) { return variant.name != name; });
  return list;
}

WD_SUITE(Ring, each_format(only("gpu_ring")));
WD_SUITE(Grouped, each_format(only("gpu_grouped")));
WD_SUITE(Stripes, each_variant(only("gpu_grouped")));

template <class T, size_t Count>
T one_of(Random& random, const std::array<T, Count>& choices) {
  return choices.at(random.below(Count));
}

ExpertsSpec random_spec(wd_format format, Random& random) {
  const bool grouped = format == WD_FORMAT_INT4 || format == WD_FORMAT_INT4_ZP;
  const bool wide_hidden = random.below(2) == 0;
  return {.format = format,
          .experts = one_of(random, std::array{1, 3, 9, 40}),
          .hidden = 32 * (1 + random.below(wide_hidden ? 45 : 5)),
          .intermediate = 32 * (1 + random.below(wide_hidden ? 5 : 45)),
          .group_size = grouped ? one_of(random, std::array{32, 64, 128, 1024, -1}) : 0,
          .scale_dtype = one_of(random, std::array{WD_F32, WD_BF16, WD_F16, WD_E8M0}),
          .global_scales = random.below(3) == 0,
          .bias_dtype = one_of(random, std::array{WD_DTYPE_DEFAULT, WD_DTYPE_DEFAULT, WD_BF16, WD_F32}),
          .activation = one_of(random, std::array{WD_SWIGLU, WD_GEGLU_TANH, WD_RELU2}),
          .weight_on_input = random.below(5) == 0,
          .layout = one_of(random, std::array{Layout::kSeparate, Layout::kGateFirst, Layout::kInterleaved}),
          .padding = 16 * random.below(2),
          .seed = random.bits()};
}

std::string random_ring_tuning(Random& random) {
  std::string tuning = "ring=1";
  for (const Knob& knob : tuning_knobs()) {
    const bool applies = knob.name.starts_with("ring_") || knob.name == "burst" || knob.name == "head";
    if (!applies || knob.changes_bits || random.below(3) == 0) continue;
    tuning += text(",", knob.name, "=", knob.lowest + random.below(knob.highest - knob.lowest + 1));
  }
  return tuning;
}

TEST_P(Ring, NeitherTheBatchNorALaunchParameterChangesABit) {
  Random random(format() + 1);
  for (int round = 0; round < 8; ++round) {
    const Layer layer(random_spec(format(), random));
    const int count = one_of(random, std::array{1, 2, 5, 13, 24, 64, 150});
    const Tokens want = check(layer, {.count = count, .top_k = 1 + random.below(4), .y_dtype = WD_F32});
    for (int trial = 0; trial < 4; ++trial) {
      const std::string tuning = random_ring_tuning(random);
      Variant tuned = variant();
      tuned.tuning = tuning.c_str();
      std::vector<int> chosen(1 + random.below(trial % 2 == 0 ? count : std::min(count, 4)));
      for (int& token : chosen) token = random.below(count);
      const Tokens got = pick(want, chosen);
      Runner(tuned, layer).run(got);
      expect_pass(compare_bits(got, want, chosen), text(describe(layer, got), ", ", tuning));
    }
  }
}

TEST_P(Ring, OnlyTheCardKeepsItFromTheseLayers) {
  Random random(format() + 1);
  for (int round = 0; round < 8; ++round) {
    const Runner runner(variant(), Layer(random_spec(format(), random)));
    const char* unmet = Call(runner, random_tokens(runner.layer, {})).plan().unmet;
    EXPECT_THAT(unmet == nullptr ? "" : unmet, testing::Not(testing::HasSubstr("multiples of 32")));
  }
}

// In 4 bits both reorder x, which has been converted into the workspace.
TEST_P(Ring, ASharedExpertAndTheRoutedOnesReadTheSameConvertedInput) {
  Layer layer(ExpertsSpec{.format = format(), .experts = 5});
  layer.add_shared(random_experts({.format = format(), .experts = 1, .seed = 2}));
  for (const int count : {3, 70}) check(layer, {.count = count, .x_dtype = WD_F32});
}

// Enough strips for the planner to leave some to be claimed, and popular experts that two warpgroups share.
TEST_P(Ring, ClaimsChangeNoBit) {
  const Layer layer(ExpertsSpec{.format = format(), .experts = 25, .hidden = 8224, .intermediate = 32});
  const Tokens want = random_tokens(layer, {.count = 64, .top_k = 3, .y_dtype = WD_F32});
  for (int token = 0; token < 64; ++token)
    want.set_ids(token, {token % 25, token < 41 ? 7 : token % 2, 24 - token % 3});
  check(Runner(variant(), layer), want);
  for (const char* tuning : {"ring=1,ring_claim=0,ring_lone_warps=0", "ring=1,ring_claim=1,ring_group_pairs=64",
                             "ring=1,ring_claim=13,ring_late_pairs=64", "ring=1,ring_late_pairs=1"}) {
    Variant tuned = variant();
    tuned.tuning = tuning;
    const Tokens got = clone(want);
    Runner(tuned, layer).run(got);
    expect_pass(compare_bits(got, want), tuning);
  }
}

// The largest tables of experts, whose last pairs fall on one expert. A token's bits are those of a decode step.
TEST_P(Ring, OneLaunchTakesThousandsOfPairs) {
  for (const auto& [experts, count] : {std::pair{512, 512}, {1024, 256}}) {
    const Runner runner(variant(),
                        Layer(ExpertsSpec{.format = format(), .experts = experts, .hidden = 32, .intermediate = 32}));
    const Tokens all = random_tokens(runner.layer, {.count = count, .top_k = 8, .y_dtype = WD_F32});
    for (int token = count / 4; token < count; ++token) all.set_ids(token, std::vector<int64_t>(8, experts - 2));
    const wd_plan plan = Call(runner, all).plan();
    EXPECT_EQ(plan.chunk_tokens, plan.unmet == nullptr ? count : 64);
    check(runner, all);
    const std::vector<int> sample{0, count / 5, count - 1};
    const Tokens some = pick(all, sample);
    runner.run(some);
    expect_pass(compare_bits(some, all, sample), describe(runner.layer, some));
  }
}

// Expert e has kPairs[e] of the pairs: none, each width of the main loop with or without a tail, and several groups.
TEST_P(Grouped, EveryWidthOfGroupGivesAPairTheSameBits) {
  constexpr std::array kPairs{0, 1, 16, 17, 41, 64, 65, 96, 97, 128, 129, 150, 0, 171, 192, 193, 531};
  Random random(format() + 1);
  for (int round = 0; round < 3; ++round) {
    ExpertsSpec spec = random_spec(format(), random);
    spec.experts = round == 1 ? 32 : kPairs.size();  // idle ones bring the mean down to the narrow build's
    spec.hidden = std::min(spec.hidden, 608) + 8 * round;
    spec.intermediate = std::min(spec.intermediate, 608) + 8 * (2 - round);
    const Runner runner(variant(), Layer(spec));
    const Tokens all = random_tokens(
        runner.layer, {.count = std::reduce(kPairs.begin(), kPairs.end()), .top_k = 1, .y_dtype = WD_F32});
    std::vector<int> sample;
    for (int expert = 0, token = 0; expert < std::ssize(kPairs); ++expert) {
      for (int i = 0; i < kPairs.at(expert); ++i) all.set_ids(token++, {expert});
      if (kPairs.at(expert) != 0) sample.push_back(token - 1 - random.below(kPairs.at(expert)));
    }
    check(runner, all);
    const Tokens some = pick(all, sample);
    runner.run(some);
    expect_pass(compare_bits(some, all, sample), describe(runner.layer, some));
  }
}

// The two run side by side, and one has a few long tasks that end well after the other's.
TEST_P(Grouped, TheSumWaitsForTheSlowerOfTheSharedAndTheRoutedExperts) {
  for (const auto& [routed, shared] : {std::pair{16384, 32}, {32, 16384}}) {
    Layer layer(ExpertsSpec{.format = format(), .experts = 2, .hidden = 192, .intermediate = routed});
    layer.add_shared(random_experts({.experts = 1, .hidden = 192, .intermediate = shared, .seed = 2}));
    check(layer, {.count = 9, .top_k = 1});
  }
  for (const auto& [routed, shared] : {std::pair{WD_FORMAT_INT4, format()}, {format(), WD_FORMAT_INT4}}) {
    Layer layer(ExpertsSpec{.format = routed, .experts = 2, .hidden = 16384, .intermediate = 32});
    layer.add_shared(random_experts({.format = shared, .experts = 1, .hidden = 16384, .intermediate = 32, .seed = 2}));
    check(layer, {.count = 9, .top_k = 1});
  }
}

// Blocks claim many tasks of several tiles.
TEST_P(Grouped, ATokensBitsAreTheSameAloneAndAmong8192) {
  check_invariance(whole_block({.format = format(), .experts = 160, .hidden = 640, .intermediate = 32}, format()),
                   {.count = 8192, .top_k = 3, .y_dtype = WD_F32}, {700, 1, 9});
}

// Tasks of one tile and of two, several to a block. The last stripe is short, and the first expert's tasks are slow.
TEST_P(Stripes, ChangeNoBit) {
  for (const auto& [experts, neurons] : {std::pair{40, 256}, {160, 64}}) {
    const Layer layer(
        ExpertsSpec{.format = WD_FORMAT_FP8_BLOCK, .experts = experts, .hidden = 2080, .intermediate = neurons});
    const Tokens want = random_tokens(layer, {.count = 101, .top_k = 4, .y_dtype = WD_F32});
    for (int token = 0; token < 80; ++token) want.set_ids(token, {0, token % experts, -1, experts - 1 - token % 7});
    check(Runner(variant(), layer), want);
    for (const char* tuning : {"stripe=1", "stripe=1280"}) {
      Variant tuned = variant();
      tuned.tuning = tuning;
      std::vector<int> all(101);
      std::iota(all.begin(), all.end(), 0);
      const Tokens got = pick(want, all);
      Runner(tuned, layer).run(got);
      expect_pass(compare_bits(got, want, all), text(describe(layer, got), ", ", tuning));
    }
  }
}

}  // namespace
}  // namespace wd::test
