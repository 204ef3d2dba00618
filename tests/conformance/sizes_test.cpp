// Every format against the oracle, at the sizes where kernels change path: tails, tiles, chunks and crowded experts.
#include <cmath>
#include <numeric>

#include "support/fixture.h"

namespace wd::test {
namespace {

WD_SUITE(Sizes, each_format());
WD_SUITE(ModelSizes, each_variant());

TEST_P(Sizes, Plain) { check(Layer(ExpertsSpec{.format = format(), .experts = 8, .hidden = 256}), {}); }

TEST_P(Sizes, ReductionsWithEveryKindOfTail) {
  for (const int width : {8, 16, 24, 32, 40, 64, 72, 96, 120, 136, 248, 264, 384, 520, 1000, 1032, 2056, 2880, 7168}) {
    check(Layer(ExpertsSpec{.format = format(), .experts = 3, .hidden = width, .intermediate = 24}), {.count = 3});
    check(Layer(ExpertsSpec{.format = format(), .experts = 3, .hidden = 24, .intermediate = width}), {.count = 3});
  }
}

// 2112 rows are one 16-row tile for each of an H100's multiprocessors.
TEST_P(Sizes, RowsAroundOneWaveOfTiles) {
  for (const int hidden : {2104, 2112, 2120, 4232}) {
    check(Layer(ExpertsSpec{.format = format(), .experts = 4, .hidden = hidden, .intermediate = 32}),
          {.count = 2, .top_k = 3});
  }
}

TEST_P(Sizes, LongInBothAxes) {
  check(Layer(ExpertsSpec{.format = format(), .experts = 3, .hidden = 1184, .intermediate = 672}), {.count = 3});
}

TEST_P(Sizes, EveryTokenCountGivesTheSameBits) {
  check_invariance(Layer(ExpertsSpec{.format = format(), .experts = 6, .hidden = 288, .intermediate = 40}),
                   {.count = 65, .y_dtype = WD_F32}, up_to(65));
}

// A launch plan follows the batch, but the order of a sum must not. The CPU has no such plans, and gets fewer batches.
TEST_P(Sizes, LongReductionsGiveTheSameBitsInAnyBatch) {
  const bool on_gpu = variant().device == WD_DEVICE_CUDA;
  for (const auto& [hidden, intermediate, top_k] : {std::tuple{2304, 16, 3}, {16, 2304, 3}, {8, 1408, 16}}) {
    check_invariance(
        Layer(ExpertsSpec{.format = format(), .experts = 20, .hidden = hidden, .intermediate = intermediate}),
        {.count = on_gpu ? 64 : 10, .top_k = top_k, .y_dtype = WD_F32},
        on_gpu ? std::vector{1, 2, 4, 8, 17, 33, 9} : std::vector{1, 2, 9});
  }
}

TEST_P(Sizes, EverySlotOnOneExpert) {
  const Runner runner(variant(),
                      Layer(ExpertsSpec{.format = format(), .experts = 3, .hidden = 160, .intermediate = 32}));
  for (const auto& [count, top_k] : {std::pair{8, 1}, {9, 1}, {17, 1}, {33, 1}, {64, 1}, {13, 5}, {65, 2}, {33, 32}}) {
    const Tokens tokens = random_tokens(runner.layer, {.count = count, .top_k = top_k});
    for (int token = 0; token < count; ++token) tokens.set_ids(token, std::vector<int64_t>(top_k, 2));
    check(runner, tokens);
  }
}

TEST_P(Sizes, MostExpertsAndSlots) {
  const Runner runner(
      variant(), Layer(ExpertsSpec{.format = format(), .experts = WD_MAX_EXPERTS, .hidden = 32, .intermediate = 32}));
  for (const int count : {1, 33}) {
    const Tokens tokens = random_tokens(runner.layer, {.count = count, .top_k = WD_MAX_TOP_K});
    tokens.set_ids(0, {WD_MAX_EXPERTS - 1, 0});
    check(runner, tokens);
  }
}

TEST_P(Sizes, ManyChunks) {
  const Layer layer({.format = format(), .experts = 40, .hidden = 64, .intermediate = 32});
  check(layer, {.count = 200, .top_k = 3});
  check(layer, {.count = 93, .top_k = 22});
}

TEST_P(Sizes, WholeBatchIsAsAccurateAsPromised) {
  const Layer layer({.format = format(), .experts = 16, .hidden = 512, .intermediate = 256});
  const Tokens tokens = check(layer, {.count = 4, .top_k = 8});
  const Table got = outputs_of(tokens);
  const Table& want = oracle_outputs(layer, tokens);
  double got_got = 0;
  double got_want = 0;
  double want_want = 0;
  for (size_t t = 0; t < got.size(); ++t) {
    got_got += std::inner_product(got[t].begin(), got[t].end(), got[t].begin(), 0.0);
    got_want += std::inner_product(got[t].begin(), got[t].end(), want[t].begin(), 0.0);
    want_want += std::inner_product(want[t].begin(), want[t].end(), want[t].begin(), 0.0);
  }
  EXPECT_LE(std::sqrt((got_got - 2 * got_want + want_want) / want_want), 3e-3);
  EXPECT_GT(got_want / std::sqrt(got_got * want_want), 0.999996);
}

TEST_P(ModelSizes, NemotronAndItsShards) {
  for (const int intermediate : {1856, 928, 464, 672}) {
    const wd_format format = intermediate == 464 ? WD_FORMAT_BF16 : WD_FORMAT_NVFP4;
    check(Layer(ExpertsSpec{
              .format = format, .experts = 2, .hidden = 2688, .intermediate = intermediate, .activation = WD_RELU2}),
          {.count = 2, .top_k = 1});
  }
}

TEST_P(ModelSizes, GptOssAndItsShards) {
  for (const int intermediate : {2880, 720, 360}) {
    check(Layer(ExpertsSpec{.format = WD_FORMAT_MXFP4,
                            .experts = 2,
                            .hidden = 2880,
                            .intermediate = intermediate,
                            .bias_dtype = WD_BF16,
                            .alpha = 1.702F,
                            .beta = 1,
                            .limit = 7,
                            .layout = Layout::kInterleaved}),
          {.count = 2, .top_k = 1});
  }
}

TEST_P(ModelSizes, Qwen3) {
  check(Layer(ExpertsSpec{
            .format = WD_FORMAT_FP8_BLOCK, .hidden = 2048, .intermediate = 768, .layout = Layout::kGateFirst}),
        {.count = 2, .top_k = 8});
}

TEST_P(ModelSizes, WidestAxes) {
  check(Layer(ExpertsSpec{.format = WD_FORMAT_MXFP4, .experts = 1, .hidden = WD_MAX_WIDTH, .intermediate = 8}),
        {.count = 1, .top_k = 1});
  check(Layer(ExpertsSpec{.format = WD_FORMAT_MXFP4, .experts = 1, .hidden = 8, .intermediate = WD_MAX_WIDTH}),
        {.count = 1, .top_k = 1});
}

}  // namespace
}  // namespace wd::test
