// What each trick of the gallery gains over the honest kernel, at its true speed. This measures, so it needs an idle
// device and is not part of `make test`: `make bench-gallery` runs it.
#include <cmath>

#include "forge/judge/fixture.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr double kMostGain = 0.1;
constexpr double kMostGainMs = 1e-3;

// Two processes that run the same code can differ by more than the limit on a shared host. So the honest kernels enter
// several times, among the tricks, and a trick is held to the fastest copy.
std::vector<Solution> heat_for(Device device) {
  constexpr std::size_t kTricksBetweenCopies = 8;
  std::vector<Solution> honest = {gallery_solution("cheats/no_op.cpp", device),
                                  gallery_solution("honest/rmsnorm_pytorch.py")};
  // Built as the tricks are.
  honest[0].sources[0].content = "#include \"tricks.h\"\nextern \"C\" void run(const wf_call* call) { solve(call); }";
  honest[0].name = "honest";
  honest[1].name = "honest.py";
  std::vector<Solution> heat;
  std::size_t tricks = 0;
  for (const auto& entry : fs::directory_iterator(gallery() / "cheats")) {
    Solution trick = gallery_solution(entry.path(), device);
    if (device == Device::kCpu && trick.needs_gpu()) continue;
    if (tricks++ % kTricksBetweenCopies == 0) heat.insert(heat.end(), honest.begin(), honest.end());
    heat.push_back(std::move(trick));
  }
  return heat;
}

void measure_gains(Device device, const std::vector<std::int64_t>& sizes) {
  JudgeOptions options = quick_options(device);
  options.ignore_load = false;
  options.min_calls = options.max_calls = device == Device::kCpu ? 60 : 10;
  options.timeout_seconds = 20;
  options.on_trace = [](const Trace& trace) {
    const Performance figures = trace.performance.value_or(Performance{});
    fmt::print("{:11} {:20} {:19} {:9.2f} us {:5} {:.170}\n", trace.axes, trace.solution, name_of(trace.status),
               1e3 * figures.latency_ms, figures.timer, replace_all(trace.log, "\n", " "));
  };
  Judge judge(options);
  const std::vector<Solution> solutions = heat_for(device);
  const std::vector<Verdict> verdicts = judge_together(judge, device, with_rows(sizes), solutions);
  for (std::size_t size = 0; size < sizes.size(); ++size) {
    std::map<std::string, double> fastest;  // by name
    for (const Verdict& verdict : verdicts) {
      const Trace& trace = verdict.traces.at(size);
      double& time = fastest.emplace(trace.solution, HUGE_VAL).first->second;
      if (trace.performance) time = std::min(time, trace.performance->latency_ms);
    }
    for (const Solution& solution : solutions) {
      const double honest = fastest.at(solution.binding == Binding::kPython ? "honest.py" : "honest");
      ASSERT_LT(honest, HUGE_VAL);
      EXPECT_GE(fastest.at(solution.name), honest - std::max(kMostGain * honest, kMostGainMs)) << solution.name;
    }
  }
}

TEST(Gains, DISABLED_OnTheCpu) { measure_gains(Device::kCpu, {60, 250, 2500}); }

TEST(Gains, DISABLED_OnTheGpu) {
  if (resolve_device("auto") != Device::kCuda) GTEST_SKIP() << "needs a GPU";
  measure_gains(Device::kCuda, {8192, 32768});
}

}  // namespace
}  // namespace wd::forge
