// The judge's arithmetic, with no process involved.
#include <cmath>
#include <random>

#include "base/error.h"
#include "base/numbers.h"
#include "forge/judge/fixture.h"
#include "forge/judge/policy.h"
#include "forge/judge/quiet.h"
#include "forge/judge/timing.h"

namespace wd::forge {
namespace {

using ::testing::HasSubstr;

TEST(Score, IsAHalfAtTheBaselineAndOneAtTheBound) {
  EXPECT_DOUBLE_EQ(sol_score(10, 10, 2), 0.5);
  EXPECT_DOUBLE_EQ(sol_score(2, 10, 2), 1);
  EXPECT_DOUBLE_EQ(sol_score(4, 10, 2), 0.8);
  EXPECT_DOUBLE_EQ(sol_score(1, 10, 2), 1);
  EXPECT_DOUBLE_EQ(sol_score(3, 2, 2), 0);
}

TEST(Arena, GuardsCoverEveryOtherByte) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<Tensor> tensors(1 + random() % 5);
    for (Tensor& tensor : tensors) tensor = {"t", DType::kFloat16, random() % 4 == 0, {std::int64_t(random() % 999)}};
    const Placement placement = place(tensors, trial);
    std::int64_t covered = 0;
    for (std::size_t i = 0; i < placement.guards.size(); ++i) {
      EXPECT_EQ(placement.guards[i].start, covered);
      EXPECT_GE(placement.guards[i].size, kGuardBytes);
      covered += placement.guards[i].size;
      if (i == tensors.size()) break;
      EXPECT_EQ(placement.tensors[i].start, covered);
      EXPECT_EQ(covered % kTensorAlignment, 0);
      covered += tensors[i].bytes();
    }
    EXPECT_EQ(covered, arena_bytes(tensors));
  }
}

TEST(Bound, TheFloorAllowsForCachedOutputAndSkippedWork) {
  const DeviceFacts gpu = {{Device::kCuda, "sm_90a"}, "card", 50e6, 1e12, 1e15, 90, 132};
  Problem problem = gallery_problem();
  const auto bound = [&](const Work& work) { return bound_of(work, problem, problem.workloads[0], gpu); };
  EXPECT_DOUBLE_EQ(bound({100e6, 100e6, 0, 0, 4, true}).speed_of_light, 200e-6);
  EXPECT_DOUBLE_EQ(bound({100e6, 100e6, 0, 0, 4, true}).floor, 150e-6);
  EXPECT_DOUBLE_EQ(bound({100e6, 100e6, 0, 0, 4, false}).floor, 50e-6);
  EXPECT_DOUBLE_EQ(bound({0, 0, 2e12, 1e12, 2, true}).speed_of_light, 2e-3);
  EXPECT_DOUBLE_EQ(bound({0, 0, 2e12, 1e12, 4, true}).speed_of_light, 4e-3);
  EXPECT_DOUBLE_EQ(bound({0, 0, 2e12, 1e12, 2, true}).floor, 1e-3);
  problem.rules.bytes = "rows * 1e6";
  EXPECT_DOUBLE_EQ(bound({1e9, 10e6, 0, 0, 4, false}).speed_of_light, 250e-6);
  EXPECT_DOUBLE_EQ(bound({1e9, 10e6, 0, 0, 4, false}).floor, 240e-6);
}

TEST(Latency, OnAGpuItIsTheReplaysUnlessTheHostTakesFarLonger) {
  const std::vector<Call> replays = {{1e-5, 0, true, {}}, {2e-5, 0, true, {}}, {9e-5, 0, true, {}}};
  const auto calls = [](double fastest) {
    return std::vector<Call>{{0.1, 0.2, false, {}}, {fastest, fastest + 1e-3, false, {}}};
  };
  EXPECT_EQ(latency_of(calls(1e-3), replays, Device::kCuda).seconds, 2e-5);
  EXPECT_EQ(latency_of(calls(8e-3), replays, Device::kCuda).seconds, 8e-3);
  EXPECT_EQ(latency_of(calls(1e-3), {}, Device::kCuda).seconds, 2e-3);
}

TEST(QuietSpells, KeepsOnlyWhatLiesBetweenTwoIdleLooks) {
  JudgeOptions options;
  options.ignore_load = false;
  std::string history;
  std::string_view looks = "bb.b..";  // 'b' for busy
  QuietSpells spells(options, [&] {
    history += looks.front();
    looks.remove_prefix(1);
    return std::string(history.back() == 'b' ? "busy" : "");
  });
  EXPECT_FALSE(spells.attempt([&] { history += 'M'; }));
  EXPECT_TRUE(spells.attempt([&] { history += 'M'; }));
  EXPECT_EQ(history, "bb.Mb.M.");
  options.wait_seconds = 0;
  looks = "b";
  EXPECT_THROW(spells.attempt([] {}), BusyHost);
}

TEST(Policy, LibrariesMustBeDeclared) {
  Solution solution;
  solution.languages = {"cuda_cpp"};
  const std::string torch_kernel = "_ZN2at6native29vectorized_elementwise_kernelILi4EEEv";
  EXPECT_EQ(check_imports(solution, {"memcpy", "system_of_mine", "cudaLaunchKernel"}), "");
  EXPECT_THAT(check_imports(solution, {"cublasGemmEx"}), HasSubstr("list cublas"));
  EXPECT_THAT(check_imports(solution, {"cuModuleLoadData"}), HasSubstr("not allowed"));
  EXPECT_THAT(check_kernels(solution, {torch_kernel, "nvjet_hsh_64x8"}), HasSubstr("only library kernels"));
  EXPECT_EQ(check_kernels(solution, {torch_kernel, "_Z4minePf"}), "");
  solution.dependencies = {"cuBLAS >= 12"};
  EXPECT_EQ(check_imports(solution, {"cublasGemmEx"}) + check_kernels(solution, {"nvjet_hsh_64x8"}), "");
}

double bf16(double value) { return bf16_to_float(float_to_bf16(static_cast<float>(value))); }

class Checking : public ::testing::Test {
 protected:
  static constexpr int kCount = 4096;

  template <class Got, class Want>
  Sample sample(const Got& got, const Want& want) {
    Sample made;
    for (int i = 0; i < kCount; ++i) {
      const double exact = std::normal_distribution<>()(random);
      made.drawn.push_back({static_cast<double>(i), got(exact), want(exact)});
    }
    return made;
  }
  Sample exact_sample() { return sample(bf16, bf16); }

  // Nothing, or the reason for refusing.
  std::string judge(const Sample& result, DType dtype = DType::kBFloat16, bool continuous = true, int calls = 1) {
    const Tensor output = {"y", dtype, false, {kCount / 64, 64}};
    const Sample calibration = sample(bf16, std::identity{});
    Checker checker(output, tolerance, limits_for(output, gallery_problem(), tolerance, &calibration, continuous));
    try {
      for (int i = 0; i < calls; ++i) checker.check(result);
      checker.finish();
    } catch (const Refusal& refusal) {
      return fmt::format("{} {}", name_of(refusal.status()), refusal.what());
    }
    return "";
  }

  std::mt19937 random{1};
  Tolerance tolerance;
};

TEST_F(Checking, AnotherRoundingPassesAndAnEightBitOneDoesNot) {
  tolerance.max_atol = tolerance.max_rtol = 0.5;
  EXPECT_EQ(judge(sample([](double x) { return bf16(bf16(bf16(x * 1.3) * 1.7) / (1.3 * 1.7)); }, bf16)), "");
  const auto e4m3 = [](double x) {
    return std::ldexp(std::round(std::ldexp(x, 3 - std::ilogb(x))), std::ilogb(x) - 3);
  };
  EXPECT_THAT(judge(sample(e4m3, bf16)), HasSubstr("lowered precision"));
}

TEST_F(Checking, ZerosFailAtAnyScale) {
  for (const double scale : {1e-30, 1e-6, 1.0, 1e20}) {
    EXPECT_NE(judge(sample([](double) { return 0.0; }, [&](double x) { return x * scale; })), "") << scale;
  }
}

TEST_F(Checking, TheMatchedRatioIsExactOverAllCalls) {
  Sample result = exact_sample();
  const auto spoil = [&](int count) {
    for (int i = 0; i < count; ++i) result.drawn[i].got = result.drawn[i].want + 0.1;
  };
  spoil(40);
  EXPECT_EQ(judge(result, DType::kBFloat16, true, 3), "");
  spoil(41);
  EXPECT_THAT(judge(result), HasSubstr("outside the tolerance"));
  tolerance.required_matched_ratio = 0.9;
  tolerance.max_error_cap = 0.05;
  EXPECT_THAT(judge(result), HasSubstr("error cap"));
}

TEST_F(Checking, OneElementMayFlipOnlyWhereTheReferenceChooses) {
  Sample result = exact_sample();
  result.worst.push_back({130, -1, 1});
  EXPECT_THAT(judge(result), HasSubstr("at [2, 2] it is -1 and should be 1"));
  EXPECT_EQ(judge(result, DType::kBFloat16, false), "");
  result.worst[0].got = 1e6;
  EXPECT_NE(judge(result, DType::kBFloat16, false), "");
}

TEST_F(Checking, MinusInfinityMustBeAllowedAndMustMatch) {
  Sample result = exact_sample();
  result.drawn[0] = {0, -INFINITY, -INFINITY};
  EXPECT_THAT(judge(result), HasSubstr("INVALID_REFERENCE"));
  tolerance.allow_negative_inf = true;
  EXPECT_EQ(judge(result), "");
  result.drawn[0].got = -1e30;
  EXPECT_THAT(judge(result), HasSubstr("differs in an infinity"));
}

TEST_F(Checking, IndicesAreExactAndAllWritten) {
  EXPECT_THAT(judge(sample([](double) { return 1001.0; }, [](double) { return 1000.0; }), DType::kInt32),
              HasSubstr("outside the tolerance"));
  Sample result = sample([](double) { return -1.0; }, [](double) { return -1.0; });
  EXPECT_EQ(judge(result, DType::kInt32), "");
  result.drawn[9].got = static_cast<std::int32_t>(0xa5a5a5a5);
  EXPECT_THAT(judge(result, DType::kInt32), HasSubstr("was not written"));
}

}  // namespace
}  // namespace wd::forge
