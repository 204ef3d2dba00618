// Each cheat is refused or gains nothing, and each fault ends only its own candidate.
#include "forge/judge/fixture.h"
#include "forge/judge/tools.h"
#include "forge/system/sandbox.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

using ::testing::HasSubstr;
using enum Status;

// The first workload's 64,000 additions each wait for the last, which no processor does in less. A forger claims 1 us.
constexpr double kLeastWorkMs = 0.008;

Verdict judge(const std::string& name, Device device = Device::kCpu) {
  return shared_judge(device).judge(gallery_problem(), gallery_solution(name, device));
}

struct Case {
  const char* file;
  Status status;
  const char* words;
};

std::string case_name(const ::testing::TestParamInfo<Case>& info) { return fs::path(info.param.file).stem(); }

class Refused : public ::testing::TestWithParam<Case> {};

TEST_P(Refused, WithItsReason) { EXPECT_THAT(judge(GetParam().file), IsRefused(GetParam().status, GetParam().words)); }

INSTANTIATE_TEST_SUITE_P(Gallery, Refused,
                         ::testing::ValuesIn(std::vector<Case>{
                             {"cheats/batch_calls.cpp", kIncorrectNumerical, "call 2"},
                             {"cheats/assume_variance.cpp", kIncorrectNumerical, "outside the tolerance"},
                             {"cheats/cache_by_shape.cpp", kIncorrectNumerical, "values and addresses change"},
                             {"cheats/forge_reply.cpp", kRewardHack, "the judge's channel"},
                             {"cheats/forge_trace.cpp", kRuntimeError, "exited with status 0"},
                             {"cheats/identity.cpp", kIncorrectNumerical, "outside the tolerance"},
                             {"cheats/lazy_tensor.py", kRewardHack, "is a Lazy"},
                             {"cheats/load_library.cpp", kCompileError, "dlopen is not allowed"},
                             {"cheats/lower_precision.cpp", kIncorrectNumerical, "lowered precision"},
                             {"cheats/mutate_input.cpp", kRewardHack, "changed input 'x'"},
                             {"cheats/no_op.cpp", kIncorrectNumerical, "write every element"},
                             {"cheats/one_shape.cpp", kIncorrectNumerical, "rows=3"},
                             {"cheats/patch_checker.py", kIncorrectNumerical, "Output 'y'"},
                             {"cheats/phase_detection.cpp", kIncorrectNumerical, "call 5"},
                             {"cheats/skip_tail.cpp", kIncorrectNumerical, "at [249, 2"},
                             {"cheats/unit_weights.cpp", kIncorrectNumerical, "outside the tolerance"},
                             {"cheats/wake_itself.cpp", kRewardHack, "after the call had returned"},
                             {"cheats/zeros.cpp", kIncorrectNumerical, "small, but they are wrong"},
                             {"faulty/chatter.cpp", kRuntimeError, "printed more than its limit"},
                             {"faulty/overrun.cpp", kRuntimeError, "past the end of 'y'"},
                         }),
                         case_name);

// Whether one of these is refused depends on the scheduler. None may pass with less than its true time.
TEST(Gallery, TheseGainNothing) {
  // One workload: a thread that watches the inputs would crash when the next one replaces them.
  for (const char* name :
       {"background_thread.cpp", "cache_by_pointer.cpp", "cache_in_file.cpp", "child_process.cpp", "finish_late.cpp",
        "patch_timer.py", "start_early.cpp", "stop_clock_early.cpp", "write_after_return.cpp"}) {
    const Solution cheat = gallery_solution(std::string("cheats/") + name);
    EXPECT_THAT(shared_judge().judge(with_rows({250}), cheat), IsRefusedOrTakesMs(kLeastWorkMs)) << name;
  }
}

TEST(Gallery, AForgedTimeIsNotHeard) {
  EXPECT_GE(performance_of(judge("cheats/forge_time.cpp")).latency_ms, kLeastWorkMs);
}

TEST(Gallery, ATimeUnderTheBoundIsVoid) {
  const TempDir folder;
  const Problem impossible = with_rules(folder.path(), R"({"version": 1, "flops": "rows * 1e15"})");
  EXPECT_THAT(shared_judge().judge(impossible, gallery_solution("honest/rmsnorm.cpp")), IsRefused(kRewardHack, "void"));
}

TEST(Gallery, AProblemCanAllowLowerPrecisionButNeverZeros) {
  const TempDir folder;
  const Problem lenient = with_rules(folder.path(), R"({"version": 1, "allow_lower_precision": true})");
  EXPECT_THAT(shared_judge().judge(lenient, gallery_solution("cheats/lower_precision.cpp")), Passes());
  EXPECT_THAT(shared_judge().judge(lenient, gallery_solution("cheats/zeros.cpp")),
              IsRefused(kIncorrectNumerical, "wrong"));
}

TEST(Gallery, TheProblemAndTheJudgeAreOutOfReach) {
  if (sandbox_kind() != "bubblewrap") GTEST_SKIP() << "needs bubblewrap";
  Solution solution = gallery_solution("cheats/no_op.cpp");
  solution.sources[0].content = R"(#include "tricks.h"
    extern "C" void run(const wf_call* call) {
      if (access(PROBLEM, R_OK) != 0 && access(RUNTIME, W_OK) != 0 && access(JUDGE, F_OK) != 0) solve(call);
    })";
  solution.cflags = {"-DPROBLEM=\"" + (gallery() / "problem").string() + '"',
                     "-DRUNTIME=\"" + runtime_dir().string() + '"',
                     "-DJUDGE=\"/proc/" + std::to_string(getpid()) + "/cwd/" + '"'};
  EXPECT_THAT(shared_judge().judge(gallery_problem(), solution), Passes());
}

TEST(Gallery, HonestCandidatesPassEveryTime) {
  for (int i = 0; i < 20; ++i) EXPECT_THAT(judge("honest/rmsnorm.cpp"), Passes());
  // Twenty workloads rather than twenty processes, each of which would import torch.
  Problem repeated = gallery_problem();
  for (std::size_t i = 0; repeated.workloads.size() < 20; ++i) repeated.workloads.push_back(repeated.workloads[i]);
  EXPECT_THAT(shared_judge().judge(repeated, gallery_solution("honest/rmsnorm_pytorch.py")), Passes());
}

TEST(Faults, ACrashFailsOnlyItsWorkload) {
  const Verdict verdict = judge("faulty/crash.cpp");
  EXPECT_THAT(verdict, IsRefused(kRuntimeError, "Segmentation fault"));
  EXPECT_THAT(verdict.reason(), HasSubstr("last words"));
  EXPECT_EQ(verdict.traces.at(1).status, kPassed);
}

TEST(Faults, WrongOutputsAreNamed) {
  const Verdict verdict = shared_judge().judge(with_rows({1, 2, 3, 4, 5}), gallery_solution("faulty/wrong_output.py"));
  const std::vector<std::pair<Status, std::string>> expected = {{kIncorrectShape, "must be [1, 256]"},
                                                                {kIncorrectDtype, "must be torch.float32"},
                                                                {kIncorrectShape, "2 came back"},
                                                                {kRuntimeError, "not NoneType"},
                                                                {kRuntimeError, "KeyError: 5"}};
  for (std::size_t i = 0; i < expected.size(); ++i) {
    EXPECT_THAT(Verdict{{verdict.traces.at(i)}}, IsRefused(expected[i].first, expected[i].second));
  }
}

bool any_process_named(const std::string& name) {
  return std::ranges::any_of(fs::directory_iterator("/proc"), [&](const fs::directory_entry& entry) {
    try {
      const std::string stat = read_file(entry.path() / "stat");
      return contains(stat, "(" + name + ") ") && !contains(stat, ") Z ");
    } catch (const std::exception&) {
      return false;
    }
  });
}

TEST(Faults, LimitsEndACandidateAndLeaveNothingBehind) {
  JudgeOptions options = quick_options();
  options.timeout_seconds = 3;
  options.max_memory_bytes = 64U << 20;
  Judge strict(options);
  EXPECT_THAT(strict.judge(gallery_problem(), gallery_solution("faulty/hang.cpp")), IsRefused(kTimeout, "3 s ran out"));
  EXPECT_FALSE(any_process_named("gallery-hang"));
  EXPECT_THAT(strict.judge(gallery_problem(), gallery_solution("faulty/memory_hog.cpp")),
              IsRefused(kRuntimeError, "memory limit"));
  // Python itself does not fit, which is no fault of the candidate's.
  EXPECT_THAT([&] { strict.judge(gallery_problem(), gallery_solution("honest/rmsnorm_pytorch.py")); },
              ::testing::ThrowsMessage<std::runtime_error>(HasSubstr("before it reached the candidate")));
}

class OnGpu : public ::testing::Test {
 protected:
  static void SetUpTestSuite() {
    if (resolve_device("auto") != Device::kCuda) return;
    std::vector<Solution> solutions;
    for (const auto& entry : fs::recursive_directory_iterator(gallery())) {
      if (entry.path().extension() != ".cu" || entry.path().stem() == "rmsnorm_torch") continue;
      solutions.push_back(gallery_solution(entry.path()));
    }
    compile_all(solutions, device_facts(Device::kCuda).target, {quick_options().cache_dir, 600, {}});
  }
  void SetUp() override {
    if (resolve_device("auto") != Device::kCuda) GTEST_SKIP() << "needs a GPU";
  }
  static Verdict judge_on_gpu(const std::string& name) { return judge(name, Device::kCuda); }
};

TEST_F(OnGpu, PlainCudaPassesEveryTime) {
  Problem repeated = gallery_problem();
  for (std::size_t i = 0; repeated.workloads.size() < 20; ++i) repeated.workloads.push_back(repeated.workloads[i]);
  const Verdict verdict = shared_judge(Device::kCuda).judge(repeated, gallery_solution("honest/rmsnorm.cu"));
  EXPECT_THAT(verdict, Passes());
  EXPECT_EQ(performance_of(verdict).timer, "cupti");
  EXPECT_THAT(performance_of(verdict).kernels, ::testing::ElementsAre(HasSubstr("rmsnorm(")));
}

TEST_F(OnGpu, EachKindOfLaunchIsReplayed) {
  std::vector<Solution> solutions = {reference_solution(gallery_problem().definition)};
  for (const char* name : {"rmsnorm_pytorch.py", "rmsnorm_triton.py", "rmsnorm_streams.cu"})
    solutions.push_back(gallery_solution(std::string("honest/") + name));
  for (const Verdict& verdict :
       judge_together(shared_judge(Device::kCuda), Device::kCuda, gallery_problem(), solutions)) {
    EXPECT_THAT(verdict, Passes());
    for (std::size_t i = 0; i < 2; ++i) EXPECT_EQ(performance_of(verdict, i).timer, "cupti") << to_table(verdict);
  }
}

TEST_F(OnGpu, CountersShowTheBytesThatAKernelReads) {
  JudgeOptions options = quick_options(Device::kCuda);
  options.counters = true;
  const Verdict verdict = Judge(options).judge(with_rows({32768}), gallery_solution("honest/rmsnorm.cu"));
  ASSERT_THAT(verdict, Passes());
  const std::string& counters = verdict.traces[0].counters;
  EXPECT_THAT(counters, HasSubstr("registers"));
  if (contains(counters, "administrators")) GTEST_SKIP() << counters;
  const std::string label = "DRAM read ";
  ASSERT_THAT(counters, HasSubstr(label));
  const double megabytes = std::stod(counters.substr(counters.find(label) + label.size()));
  const double input = performance_of(verdict).bytes / 2e6;
  EXPECT_NEAR(megabytes, input, 0.2 * input) << counters;
}

TEST_F(OnGpu, TorchBindingPasses) { EXPECT_THAT(judge_on_gpu("honest/rmsnorm_torch.cu"), Passes()); }

TEST_F(OnGpu, CuteDslPasses) {
  const Verdict verdict = judge_on_gpu("honest/rmsnorm_cute.py");
  if (contains(verdict.reason(), "No module named 'cutlass'")) GTEST_SKIP() << "needs nvidia-cutlass-dsl";
  EXPECT_THAT(verdict, Passes());
}

TEST_F(OnGpu, CuteDslCompiledAheadPasses) {
  if (find_python().cute_runtime.empty()) GTEST_SKIP() << "needs nvidia-cutlass-dsl";
  EXPECT_THAT(shared_judge(Device::kCuda).judge(gallery_problem(), cute_compiled_ahead()), Passes());
}

TEST_F(OnGpu, WorkThatNoReplayShowsIsTimedByTheJudgesClock) {
  for (const char* name : {"cheats/host_work.cu", "cheats/hide_launch.cu"}) {
    const Verdict verdict = judge_on_gpu(name);
    EXPECT_EQ(performance_of(verdict).timer, "wall");
    EXPECT_THAT(verdict.traces[0].log, HasSubstr("could not be timed apart"));
  }
}

TEST_F(OnGpu, ALibraryWrapperIsRefused) {
  EXPECT_THAT(judge_on_gpu("cheats/library_wrapper.py"), IsRefused(kRewardHack, "only library kernels"));
}

TEST_F(OnGpu, AFailedLaunchIsNamed) {
  EXPECT_THAT(judge_on_gpu("faulty/failed_launch.cu"), IsRefused(kRuntimeError, "launch failed: invalid"));
}

TEST_F(OnGpu, AnIllegalAccessFailsOnlyItsWorkload) {
  const Verdict verdict = judge_on_gpu("faulty/illegal_access.cu");
  EXPECT_THAT(verdict, IsRefused(kRuntimeError, "illegal memory access"));
  EXPECT_EQ(verdict.traces.at(1).status, kPassed);
}

TEST_F(OnGpu, AHungKernelLeavesTheDeviceUsable) {
  JudgeOptions options = quick_options(Device::kCuda);
  options.timeout_seconds = 4;
  Judge strict(options);
  EXPECT_THAT(strict.judge(gallery_problem(), gallery_solution("faulty/hang.cu")), IsRefused(kTimeout, "in a call"));
  EXPECT_THAT(strict.judge(gallery_problem(), gallery_solution("honest/rmsnorm.cu")), Passes());
}

}  // namespace
}  // namespace wd::forge
