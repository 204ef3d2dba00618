// What workers are told besides their own problem: why a kernel is slow, and what happened on similar problems.
#include "forge/campaign/workers/briefing.h"

#include "forge/campaign/support.h"
#include "forge/judge/resources.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

using ::testing::AllOf;

class BriefingTest : public CampaignTest {
 protected:
  fs::path add_problem(const std::string& name, const std::string& formula) {
    ProblemText text;
    text.reference = "def run(x):\n    return " + formula + "\n";
    return write_problem(problems_ / name, text);
  }

  std::string task(const std::string& name, std::size_t max_bytes = kNoLimit) {
    forge::Run run(out_);
    const std::vector<Track> tracks = run.ledger().tracks();
    return task_for(run, *std::ranges::find(tracks, name, &Track::name), max_bytes);
  }

  void solve_a_norm() {
    const fs::path norm = add_problem("rms", "x * x.pow(2).mean(-1, True).rsqrt()");
    write_file(norm / "solutions/one_pass.cpp", "// Keeps the row in registers.\n" + kernel_taking(2));
    write_file(norm / "solutions/racy.cpp", kernel_taking(0));
    write_file(norm / "solutions/two_passes.cpp", kernel_taking(4));
    write_file(add_problem("scan", "x.cumsum(-1)") / "solutions/serial.cpp", kernel_taking(3));
  }

  const char* const kSimilar = "(x + 1) * torch.rsqrt(x.pow(2).mean(-1, True))";
};

TEST_F(BriefingTest, LessonsComeFromSimilarProblemsOnly) {
  solve_a_norm();
  add_problem("shifted", kSimilar);
  run_with(R"({"workers": []})");
  EXPECT_THAT(task("shifted"),
              AllOf(HasSubstr("### rms, in this run, on Card A\n\n- won: solutions/one_pass.cpp -> 2 ms, 5.00x"),
                    HasSubstr("solutions/two_passes.cpp -> 4 ms"), HasSubstr("- failed: solutions/racy.cpp -> "),
                    HasSubstr("Keeps the row in registers"), Not(HasSubstr("serial"))));
  EXPECT_THAT(task("scan"), Not(HasSubstr("similar problems")));
  EXPECT_THAT(task("shifted", 700), AllOf(HasSubstr(kSimilar), HasSubstr("M=5 N=333"), Not(HasSubstr("racy"))));
}

TEST_F(BriefingTest, ASharedWordInTheNameIsEnoughForALesson) {
  solve_a_norm();
  add_problem("fused_rms", "torch.rms_norm(x, x.shape[-1:])");
  run_with(R"({"workers": []})");
  EXPECT_THAT(task("fused_rms"), AllOf(HasSubstr("### rms, in this run"), Not(HasSubstr("serial"))));
}

TEST_F(BriefingTest, LessonsComeFromTheEarlierRunsThatAreNamed) {
  solve_a_norm();
  run_with(R"({"workers": []})");
  const std::string ledger = read_file(out_ / "ledger.sqlite");
  // Written by commit 43504cb, for a problem named rmsnorm whose folder has gone.
  write_file(scratch_.path() / "released/ledger.sqlite",
             read_file(WD_SOURCE_DIR "/tests/forge/campaign/ledger-1/ledger.sqlite"));
  problems_ = scratch_.path() / "other problems";
  out_ = scratch_.path() / "later";
  add_problem("add_rmsnorm", kSimilar);
  EXPECT_THAT(error_of([&] { run_with(R"({"workers": [], "lessons": ["absent"]})"); }),
              HasSubstr("absent: the config names it under \"lessons\""));
  run_with(R"({"workers": []})");
  EXPECT_THAT(task("add_rmsnorm"), Not(HasSubstr("similar problems")));
  run_with(R"({"workers": [], "lessons": ["run", "released"]})");
  EXPECT_THAT(task("add_rmsnorm"),
              AllOf(HasSubstr("### rms, in the earlier run run"), HasSubstr("won: solutions/one_pass"),
                    HasSubstr("### rmsnorm, in the earlier run released")));
  EXPECT_EQ(read_file(scratch_.path() / "run/ledger.sqlite"), ledger);
}

TEST(Diagnosis, GivesRatesAgainstTheBoundAndSurvivesTheLedger) {
  Verdict verdict = verdict_of({"only"}, {2});
  EXPECT_EQ(diagnosis_of(verdict), "") << "a released ledger's traces have no such figures";
  Performance& figures = verdict.traces[0].performance.value();
  figures.bytes = 1e9;
  figures.memory_ms = 0.5;
  figures.flops = 4e11;
  figures.matrix_ms = 1;
  verdict.traces[0].resources = "gemm(): 255 registers a thread\n";
  verdict.traces[0].counters = "L2 hits 12.5%";
  EXPECT_THAT(diagnosis_of(parse_verdict(to_jsonl(verdict), "")),
              AllOf(HasSubstr("500 GB/s, 25% of the peak; 200 TFLOP/s, 50% of the peak; the bound is matrix time"),
                    HasSubstr("time\n  L2 hits 12.5%\n"), HasSubstr("gemm(): 255 registers a thread")));
}

TEST_F(BriefingTest, AWorkerHearsOfSpillsBeforeAnyGpuHasRunItsKernel) {
  if (!find_program("nvcc")) GTEST_SKIP() << "there is no nvcc";
  write_file(problems_ / "double/solutions/greedy.cu", R"(
      __global__ void lean(float* x) { __shared__ float s[64]; s[threadIdx.x] = *x; __syncthreads(); *x = s[5]; }
      __global__ void __launch_bounds__(1024, 2) greedy(volatile float* x) {
        float kept[64];
        _Pragma("unroll") for (int i = 0; i < 64; ++i) kept[i] = x[i];
        _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = kept[63 - i];
      }
      extern "C" void run(const void*) {})");
  options_.executor = make_executor;
  run_with(R"({"workers": [], "executor": {"kind": "offline"}})");
  forge::Run run(out_);
  EXPECT_THAT(feedback_on(run, run.ledger().attempt(1)),
              ::testing::ContainsRegex("greedy.*: 32 registers a thread, SPILLS [1-9][0-9]* bytes of stores.*\n"
                                       "lean.*no spills, 0 bytes of stack, 256 bytes of static shared memory"));
  EXPECT_THAT(compile(run.solution_of(1), run.target()).log, Not(HasSubstr("ptxas")));
}

}  // namespace
}  // namespace wd::forge
