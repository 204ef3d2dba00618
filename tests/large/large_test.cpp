// Offsets past 32 bits, prefill-sized batches and full-sized experts, on the GPU.
#include <algorithm>

#include "cuda/runtime/device.h"
#include "support/cuda/streams.h"
#include "support/fixture.h"
#include "support/spread.h"

namespace wd::test {
namespace {

WD_SUITE(Offsets, each_format(variants_on(WD_DEVICE_CUDA)));

// Fills the region with copies of the pattern, by doubling on the device.
Region repeated(const Rows& pattern, int period, int64_t rows) {
  Region region(WD_DEVICE_CUDA, rows * pattern.stride, Fence::kExact);
  size_t done = period * pattern.stride;
  region.write(0, pattern.data, done);
  for (; done < region.size(); done *= 2) {
    cuda::copy(region.data() + done, region.data(), std::min(done, region.size() - done));
  }
  return region;
}

// `total` experts, of which expert e is a copy of the layer's expert e % E.
struct RepeatedExperts {
  std::vector<Region> regions;
  TestExperts experts;

  RepeatedExperts(TestExperts few, int total) : experts(std::move(few)) {
    for (const auto projection : kProjections) {
      for (const auto member : kGrids) {
        Grid& grid = experts.*projection.*member;
        if (grid.data == nullptr) continue;
        const Rows pattern{grid.data, grid.expert_stride, WD_DTYPE_DEFAULT};
        grid.data = regions.emplace_back(repeated(pattern, experts.spec.experts, total)).data();
      }
    }
    experts.spec.experts = total;
    experts.buffers = {};
  }
};

class Large : public Conformance {
 protected:
  // The batch repeats a prime number of tokens, so no wrapped offset finds an equal row.
  void check_long_batch(const Layer& layer, int64_t count, int top_k) {
    constexpr int kPeriod = 7;
    const Runner runner(invariant(variant()), layer);
    const Tokens pattern = random_tokens(runner.layer, {.count = kPeriod, .top_k = top_k});
    check(runner, pattern);

    const Region x = repeated(pattern.x, kPeriod, count);
    const Region ids = repeated(pattern.ids, kPeriod, count);
    const Region weights = repeated(pattern.weights, kPeriod, count);
    const Region y(WD_DEVICE_CUDA, count * pattern.y.stride, Fence::kBands);
    const Region workspace(WD_DEVICE_CUDA, runner.workspace_bytes(count, top_k), Fence::kBands);
    Call call(runner, clone(pattern));
    call.batch.tokens = count;
    call.batch.x = x.data();
    call.batch.ids = ids.data();
    call.batch.routing_weights = weights.data();
    call.batch.y = y.data();
    call.context.workspace = workspace.data();
    call.context.workspace_bytes = workspace.size();
    call.launch();
    call.wait();

    std::vector<int64_t> rows{52428, 52429, 65535, count - 1};
    for (int64_t row = 0; row < count; row += 499) rows.push_back(row);
    for (const int64_t row : rows) {
      const std::vector<int> source{static_cast<int>(row % kPeriod)};
      const Tokens sample = pick(pattern, source);
      std::ranges::copy(y.read(row * pattern.y.stride, pattern.y.stride), sample.y.data);
      expect_pass(compare_bits(sample, pattern, source),
                  text("row ", row, " of ", count, ", ", describe(layer, pattern)));
    }
  }

  // Runs on `total` experts made from the few in `spec`, checks sampled tokens, then repeats the call.
  void check_many_experts(const ExpertsSpec& spec, int total, const TokensSpec& batch, int runs) {
    const TestExperts few = random_experts(spec);
    const RepeatedExperts many(few, total);
    const Runner runner(variant(), Layer(many.experts));
    const Tokens tokens = random_tokens(runner.layer, batch);
    runner.run(tokens);

    const std::vector<int> sampled{0, batch.count / 2, batch.count - 1};
    const Tokens sample = pick(tokens, sampled);
    Table got;
    for (int i = 0; i < sample.spec.count; ++i) {
      got.push_back(row_of(tokens.y, sampled[i], spec.hidden));
      for (int slot = 0; slot < batch.top_k; ++slot) sample.ids.row<int32_t>(i)[slot] %= spec.experts;
    }
    expect_pass(compare_close(got, oracle_outputs(Layer(few), sample)), describe(runner.layer, tokens));
    expect_pass(repeat(runner, tokens, runs), describe(runner.layer, tokens));
  }
};
WD_INSTANTIATE(Large, each_variant(variants_on(WD_DEVICE_CUDA)));

TEST(Machine, HasAGpu) { EXPECT_GT(wd_cuda_device_count(), 0); }

TEST_P(Offsets, ExpertsPastFourGibibytes) {
  const Layer layer(
      ExpertsSpec{.format = format(), .experts = 4, .hidden = 4096, .intermediate = 1024, .bias_dtype = WD_BF16});
  const Tokens tokens = random_tokens(layer, {.count = 1, .top_k = 4});
  run_spread_experts(variant(), layer, tokens, {0, 255, 256, 511}, 512);
  expect_oracle(layer, tokens);
}

TEST_P(Large, TokensPastFourGibibytes) {
  const Runner runner(variant(), whole_block({}, WD_FORMAT_BF16));
  for (const wd_dtype dtype : {WD_BF16, WD_F32}) {
    const Tokens tokens = random_tokens(runner.layer, {.count = 66, .x_dtype = dtype});
    run_spread_tokens(runner, tokens, int64_t{1} << 27);
    expect_oracle(runner.layer, tokens);
  }
}

TEST_P(Large, HundredThousandTokens) {
  check_long_batch(Layer(ExpertsSpec{.hidden = 1024, .intermediate = 2048}), 100000, 6);
}

TEST_P(Large, MoreTokensThanAGridAxisHolds) {
  check_long_batch(Layer(ExpertsSpec{.experts = 16, .hidden = 4096, .intermediate = 64}), 65536, 10);
}

// A chunk's pairs have more outputs than the workspace holds, so the grouped design makes y in three slabs.
TEST_P(Large, ASharedExpertKeepsStepWithEverySlab) {
  Layer layer(ExpertsSpec{.format = WD_FORMAT_MXFP4, .experts = 16, .hidden = 2080, .intermediate = 32});
  layer.add_shared(random_experts({.experts = 1, .hidden = 2080, .intermediate = 96, .seed = 2}));
  check_long_batch(layer, 65536, 16);
}

TEST_P(Large, SixGibibytesOfExperts) {
  check_many_experts({.experts = 3, .hidden = 4096, .intermediate = 1024}, 256, {.count = 16, .top_k = 6}, 100);
}

TEST_P(Large, ScalesStayWithTheirExpertsOverManyRuns) {
  check_many_experts({.format = WD_FORMAT_MXFP4, .experts = 37, .hidden = 4096, .intermediate = 256}, 256,
                     {.count = 4, .top_k = 6}, 2000);
}

TEST_P(Large, AllTokensOnTwoWideExperts) {
  check_many_experts({.format = WD_FORMAT_FP8_BLOCK, .experts = 1, .hidden = 4096, .intermediate = 14336}, 2,
                     {.count = 32, .top_k = 2}, 0);
}

}  // namespace
}  // namespace wd::test
