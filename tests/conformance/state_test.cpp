// Nothing carries over from one call to the next: not in the workspace, between threads or between processes.
#include <cmath>
#include <future>

#include "support/fixture.h"

namespace wd::test {
namespace {

WD_SUITE(State, each_variant());

bool on_gpu(const Variant& variant) { return variant.device == WD_DEVICE_CUDA; }

void scale_x(const Tokens& tokens, float factor) {
  for (int token = 0; token < tokens.spec.count; ++token) {
    for (int k = 0; k < tokens.hidden; ++k) tokens.x.store(token, k, tokens.x.load(token, k) * factor);
  }
}

// x of 2^-61 gives activations near 1e-37.
TEST_P(State, WorkspaceMayHoldAnything) {
  const Runner runner(variant(), whole_block({.format = WD_FORMAT_MXFP8}, WD_FORMAT_FP8_BLOCK));
  const Region workspace(variant().device, runner.workspace_bytes(8, 2), Fence::kBands);
  workspace.write(0, Bytes(workspace.size(), 0).data(), workspace.size());
  uint64_t seed = 0;
  for (const float factor : {1.0F, 0.0F, 0x1p-61F}) {
    for (const int count : {8, 1, 5, 8}) {
      const Tokens fresh = random_tokens(runner.layer, {.count = count, .seed = ++seed});
      scale_x(fresh, factor);
      Call call(runner, clone(fresh));
      call.context.workspace = workspace.data();
      call.context.workspace_bytes = workspace.size();
      call.launch();
      call.finish();
      runner.run(fresh);
      expect_pass(compare_bits(call.tokens, fresh), text(call.description(), ", x times ", factor));
      for (const double value : row_of(fresh.y, 0, fresh.hidden)) ASSERT_TRUE(std::isfinite(value)) << factor;
    }
  }
  EXPECT_NO_THROW(static_cast<void>(workspace.contents()));
}

TEST_P(State, WorkspaceNeedsOnlySixteenByteAlignment) {
  const Runner runner(variant(), whole_block({}, WD_FORMAT_BF16));
  Call call(runner, random_tokens(runner.layer, {.x_dtype = WD_F32}));
  const Region workspace(variant().device, call.workspace.size() + 16, Fence::kPageEnd);
  call.context.workspace = workspace.data();
  call.launch();
  call.finish();
  expect_oracle(runner.layer, call.tokens);
}

// Each layer reads the one before it from the same buffer, through the same workspace, with no wait in between.
TEST_P(State, CallsInARowSeeEachOthersResults) {
  const ExpertsSpec spec{.hidden = 512, .intermediate = 64, .bias_dtype = WD_BF16, .limit = 2};
  for (const Layer& layer : {Layer(spec), whole_block(spec, WD_FORMAT_MXFP4)}) {
    const Runner runner(variant(), layer);
    std::vector<Tokens> results;
    for (const bool waits : {true, false}) {
      Tokens tokens = random_tokens(layer, {.count = 5});
      tokens.y = tokens.x;
      const Call call(runner, tokens);
      for (int depth = 0; depth < 12; ++depth) {
        call.launch();
        if (waits) call.wait();
      }
      call.finish();
      results.push_back(tokens);
    }
    expect_pass(compare_bits(results[1], results[0]), describe(layer, results[0]));
    EXPECT_GT(std::abs(results[0].y.load(0, 0)), 0);
  }
}

TEST_P(State, EveryRunGivesTheSameBits) {
  const Runner runner(variant(), Layer(ExpertsSpec{.format = WD_FORMAT_MXFP4, .experts = 16, .intermediate = 32}));
  const Tokens first = random_tokens(runner.layer, {.count = 8, .top_k = 8, .y_dtype = WD_F32});
  const Tokens inputs = clone(first);
  check(runner, first);
  Call call(runner, clone(first));
  for (int run = 0; run < (on_gpu(variant()) ? 200 : 40); ++run) {
    call.reload(inputs);
    call.context.threads = run % 5;
    call.launch();
    call.finish();
    expect_pass(compare_bits(call.tokens, first), text("run ", run, ", threads ", run % 5));
  }
}

TEST_P(State, HostThreadsShareOnlyTheWeights) {
  const Runner runner(variant(), whole_block({.hidden = 64, .intermediate = 32}, WD_FORMAT_BF16));
  std::vector<std::future<std::string>> verdicts;
  for (const int count : {1, 9, 3}) {
    const Tokens serial = random_tokens(runner.layer, {.count = count, .seed = static_cast<uint64_t>(count)});
    check(runner, serial);
    verdicts.push_back(std::async(std::launch::async, [&runner, serial] {
      std::string verdict;
      for (int run = 0; run < 50 && verdict.empty(); ++run) {
        const Tokens tokens = random_tokens(runner.layer, serial.spec);
        runner.run(tokens);
        verdict = compare_bits(tokens, serial);
      }
      return verdict;
    }));
  }
  for (auto& verdict : verdicts) expect_pass(verdict.get(), "three threads");
}

std::string hash_on_cpu() {
  std::string hashes;
  for (const Variant& variant : variants_on(WD_DEVICE_CPU)) {
    const Runner runner(variant, whole_block({.experts = 16}, WD_FORMAT_MXFP4));
    const Tokens tokens = random_tokens(runner.layer, {.count = 8, .top_k = 8, .y_dtype = WD_F32});
    runner.run(tokens);
    hashes += text(variant.name, " ", hash_of(tokens.buffers), ";");
  }
  return hashes;
}

TEST(Processes, AgreeOnTheCpu) { expect_same_in_new_process(hash_on_cpu, hash_on_cpu); }

}  // namespace
}  // namespace wd::test
