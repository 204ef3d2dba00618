// Ids that are repeated, dead or mapped, empty batches, and tokens that are not finite.
#include <climits>
#include <cmath>
#include <cstring>

#include "support/fixture.h"

namespace wd::test {
namespace {

WD_SUITE(Ids, each_variant());
WD_SUITE(Poison, each_format());

void kill_slots(const Tokens& tokens, int experts) {
  for (int token = 0; token < tokens.spec.count; ++token) {
    for (int slot = 0; slot < tokens.spec.top_k; ++slot) {
      const int64_t id = tokens.ids.load_id(token, slot);
      if (id < 0 || id >= experts) tokens.weights.store(token, slot, kNan);
    }
  }
}

TEST_P(Ids, RepeatedIdsAllCount) {
  const Layer layer(ExpertsSpec{.experts = 144, .hidden = 64, .intermediate = 32});
  const Runner runner(variant(), layer);
  const Tokens tokens = random_tokens(layer, {.count = 9, .top_k = 6, .y_dtype = WD_F32});
  const Tokens merged = clone(tokens);
  for (int token = 0; token < 9; ++token) {
    tokens.set_ids(token, {3, 3, 7, 7, 7, 1});
    fill_row(tokens.weights, token, 6, 1);
    merged.set_ids(token, {1, 3, 7, -1, -1, -1});
    for (int slot = 0; slot < 3; ++slot) merged.weights.store(token, slot, static_cast<float>(slot + 1));
  }
  runner.run(tokens);
  expect_pass(compare_close(outputs_of(tokens), oracle_outputs(layer, merged)), describe(layer, tokens));
}

TEST_P(Ids, AllDeadGivesExactZeros) {
  const Layer layer(ExpertsSpec{.bias_dtype = WD_F32});
  for (const int count : {1, 4, 70}) {
    const Tokens tokens = random_tokens(layer, {.count = count});
    for (int token = 0; token < count; ++token) tokens.set_ids(token, {-1, -1});
    kill_slots(tokens, 8);
    Runner(variant(), layer).run(tokens);
    expect_pass(compare_exact(outputs_of(tokens), Table(count, std::vector<double>(256))), describe(layer, tokens));
  }
}

TEST_P(Ids, IdsOutOfRangeAreSkippedAndTheirWeightsUnread) {
  const std::vector<int64_t> narrow{-1, 8, INT_MIN, INT_MAX, 1024 + 3, 65536 + 3};
  const std::vector<int64_t> wide{-1, 8, (int64_t{1} << 32) + 3, 3 - (int64_t{1} << 32), INT64_MIN, INT64_MAX};
  for (const wd_dtype dtype : {WD_I32, WD_I64}) {
    const Layer layer(ExpertsSpec{.bias_dtype = WD_BF16, .weight_on_input = dtype == WD_I64});
    const Runner runner(variant(), layer);
    const Tokens tokens = random_tokens(layer, {.count = 6, .ids_dtype = dtype});
    const Tokens alone = random_tokens(layer, {.count = 6, .top_k = 1});
    for (int token = 0; token < 6; ++token) {
      const int64_t dead = (dtype == WD_I32 ? narrow : wide)[token];
      tokens.set_ids(token, token % 2 == 0 ? std::vector<int64_t>{2, dead} : std::vector<int64_t>{dead, 2});
      alone.set_ids(token, {2});
      alone.weights.store(token, 0, tokens.weights.load(token, token % 2));
    }
    kill_slots(tokens, 8);
    runner.run(tokens);
    expect_pass(compare_close(outputs_of(tokens), oracle_outputs(layer, alone)), dtype_name(dtype));
  }
}

TEST_P(Ids, ExpertParallelRanksSumToTheWhole) {
  const TestExperts whole = random_experts({.format = WD_FORMAT_NVFP4, .experts = 16, .bias_dtype = WD_BF16});
  const Tokens tokens = random_tokens(Layer(whole), {.count = 9, .top_k = 3, .y_dtype = WD_F32, .seed = 4});
  tokens.set_ids(0, {-1, 15, 16});
  tokens.set_ids(1, {INT_MIN, INT_MAX, 0});
  kill_slots(tokens, 16);
  Table sum(9, std::vector<double>(256));
  for (int rank = 0; rank < 4; ++rank) {
    Layer layer(compacted(expert_shard(whole, 4 * rank, 4)));
    std::vector<int32_t> map(16, -1);
    for (int local = 0; local < 4; ++local) map[4 * rank + local] = local;
    layer.add_expert_map(map);
    const Tokens part = clone(tokens);
    check(Runner(variant(), layer, rank % 2 == 0 ? Fence::kPageStart : Fence::kPageEnd), part);
    accumulate(sum, outputs_of(part));
  }
  expect_pass(compare_close(sum, oracle_outputs(Layer(whole), tokens)), "the sum of four ranks");
}

TEST_P(Ids, MapEntriesOutOfRangeAreSkipped) {
  Layer layer(ExpertsSpec{.experts = 2});
  std::vector<int32_t> map(2000, -1);
  map[0] = 2;
  map[1] = INT_MIN;
  map[1999] = 1;
  layer.add_expert_map(map);
  const Tokens tokens = random_tokens(layer, {.count = 2, .ids_dtype = WD_I64});
  tokens.set_ids(0, {0, 1});
  tokens.set_ids(1, {1999, (int64_t{1} << 32) + 1999});
  check(Runner(variant(), layer), tokens);
  EXPECT_EQ(tokens.y.load(0, 0), 0);
  EXPECT_NE(tokens.y.load(1, 0), 0);
}

TEST_P(Ids, EmptyBatchNeedsNoTensors) {
  for (const Layer& layer : {Layer(ExpertsSpec{}), Layer(RouterSpec{}), whole_block({}, WD_FORMAT_BF16)}) {
    const Runner runner(variant(), layer);
    const Call call(runner, random_tokens(layer, {.count = 0}));
    ASSERT_EQ(call.batch.x, nullptr);
    EXPECT_EQ(call.try_launch(), WD_OK) << wd_last_error();
    call.finish();
  }
}

TEST_P(Poison, UnusedExpertsAreNeverRead) {
  const TestExperts experts = random_experts(
      {.format = format(), .hidden = 72, .intermediate = 24, .global_scales = true, .bias_dtype = WD_BF16});
  for (const int unused : {0, 2, 4, 6, 7}) poison_expert(experts, unused);
  const Layer layer(experts);
  const Tokens tokens = random_tokens(layer, {.count = 3});
  for (int token = 0; token < 3; ++token) tokens.set_ids(token, {2 * token + 1, token == 1 ? -1 : 3});
  check(Runner(variant(), layer), tokens);
}

TEST_P(Poison, NonFiniteTokensHarmNoOthers) {
  for (const Layer& layer : {Layer(ExpertsSpec{.format = format(), .experts = 3, .hidden = 96, .intermediate = 96}),
                             whole_block({.format = format(), .hidden = 96, .intermediate = 24}, format())}) {
    const Runner runner(variant(), layer);
    const Tokens clean = random_tokens(layer, {.count = 12});
    const Tokens dirty = clone(clean);
    for (const auto& [token, value] : {std::pair{1, kNan}, {5, kInfinity}, {10, -kInfinity}}) {
      fill_row(dirty.x, token, 96, value);
    }
    runner.run(clean);
    runner.run(dirty);
    const std::vector<int> others{0, 2, 3, 4, 6, 7, 8, 9, 11};
    const Tokens survivors = pick(dirty, others);
    for (int i = 0; i < 9; ++i) std::memcpy(survivors.y.at(i, 0), dirty.y.at(others[i], 0), dirty.y.stride);
    expect_pass(compare_bits(survivors, clean, others), describe(layer, dirty));
    EXPECT_TRUE(std::isnan(dirty.y.load(1, 0))) << "NaN must not be hidden";
  }
}

}  // namespace
}  // namespace wd::test
