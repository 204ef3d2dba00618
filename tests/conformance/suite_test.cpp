// The suite's own checks catch the faults they are there for.
#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <stdexcept>

#include "support/fixture.h"

namespace wd::test {
namespace {

using testing::HasSubstr;

Variant cpu() { return variants_on(WD_DEVICE_CPU).front(); }

TEST(Suite, WrongKernelsFail) {
  for (const Case& each : each_format({cpu()})) {
    const TestExperts experts =
        random_experts({.format = each.format, .experts = 32, .hidden = 128, .intermediate = 64});
    const Layer layer(experts);
    const Tokens tokens = random_tokens(layer, {.top_k = 8});
    const Table& want = oracle_outputs(layer, tokens);
    const auto verdict = [&](const Layer& used, void (*spoil)(const Tokens&)) {
      const Tokens spoiled = clone(tokens);
      spoil(spoiled);
      Runner(cpu(), used).run(spoiled);
      return compare_close(outputs_of(spoiled), want);
    };
    SCOPED_TRACE(each.name);
    EXPECT_EQ(verdict(layer, [](const Tokens&) {}), "");
    EXPECT_THAT(verdict(layer, [](const Tokens& t) { fill_row(t.x, 2, t.hidden, 0); }), HasSubstr("token 2"));
    EXPECT_THAT(verdict(layer, [](const Tokens& t) { t.set_ids(1, {-1}); }), HasSubstr("token 1"));
    const auto two_percent = [](const Tokens& t) {
      for (int slot = 0; slot < 8; ++slot) t.weights.row<float>(3)[slot] *= 1.02F;
    };
    EXPECT_THAT(verdict(layer, two_percent), HasSubstr("token 3"));
    TestExperts swapped = experts;
    std::swap(swapped.gate, swapped.up);
    EXPECT_THAT(verdict(Layer(swapped), [](const Tokens&) {}), HasSubstr("4 of 4 tokens"));
  }
}

TEST(Suite, OneWrongValueInALongRowFails) {
  const Table want{std::vector<double>(7168, 1e-20)};
  for (const double value : {1.1e-20, double{kNan}}) {
    Table got = want;
    got[0][77] = value;
    EXPECT_THAT(compare_close(got, want), HasSubstr("[77]"));
  }
}

TEST(Suite, StrayWritesFail) {
  const Runner runner(cpu(), Layer(ExpertsSpec{}));
  const auto expect_caught = [&](uint8_t* (*place)(const Call&)) {
    const Call call(runner, random_tokens(runner.layer, {.padding = 1}));
    call.launch();
    *place(call) ^= 1;
    EXPECT_THROW(call.finish(), std::runtime_error);
  };
  expect_caught([](const Call& call) { return in_place(call.batch.ids); });
  expect_caught([](const Call& call) { return in_place(call.batch.y) - 1; });
  expect_caught([](const Call& call) { return in_place(call.batch.y) + call.batch.y_stride - 1; });
  expect_caught([](const Call& call) { return call.workspace.data() + call.workspace.size(); });
}

// A build that leaves CUDA out on purpose, or a run that hides the GPUs, has said that it wants no GPU tests.
TEST(Suite, GpuTestsRunWhereThereIsAGpu) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const bool wanted = WD_CUDA_WANTED != 0 && (visible == nullptr || *visible != '\0');
  const bool present = std::filesystem::exists("/dev/nvidiactl");
  EXPECT_FALSE(wanted && present && variants_on(WD_DEVICE_CUDA).empty())
      << "this machine has an NVIDIA GPU, but the build has no CUDA back end or the driver is too old for it";
}

}  // namespace
}  // namespace wd::test
