// What each trick of the gallery gains over the honest kernel, at its true speed. This measures, so it needs an idle
// device and is not part of `make test`: `make bench-gallery` runs it.
#include "forge/judge/fixture.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr double kMostGain = 0.1;
constexpr double kMostGainMs = 1e-3;

// The honest kernel comes first, and is built as the tricks are.
std::vector<Solution> tricks_for(Device device) {
  std::vector<Solution> solutions = {gallery_solution("cheats/no_op.cpp", device)};
  solutions[0].name = "honest";
  solutions[0].sources[0].content =
      "#include \"tricks.h\"\nextern \"C\" void run(const wf_call* call) { solve(call); }";
  for (const auto& entry : fs::directory_iterator(gallery() / "cheats")) {
    Solution trick = gallery_solution(entry.path(), device);
    if (device == Device::kCuda || !trick.needs_gpu()) solutions.push_back(std::move(trick));
  }
  solutions.push_back(gallery_solution("honest/rmsnorm_pytorch.py"));
  return solutions;
}

void measure_gains(Device device, const std::vector<std::int64_t>& sizes) {
  JudgeOptions options = quick_options(device);
  options.ignore_load = false;
  options.min_calls = options.max_calls = device == Device::kCpu ? 30 : 10;
  options.timeout_seconds = 20;
  options.on_trace = [](const Trace& trace) {
    const Performance figures = trace.performance.value_or(Performance{});
    fmt::print("{:11} {:20} {:19} {:9.2f} us {:5} {:.170}\n", trace.axes, trace.solution, name_of(trace.status),
               1e3 * figures.latency_ms, figures.timer, replace_all(trace.log, "\n", " "));
  };
  Judge judge(options);
  const std::vector<Solution> solutions = tricks_for(device);
  const std::vector<Verdict> verdicts = judge_together(judge, device, with_rows(sizes), solutions);
  for (std::size_t size = 0; size < sizes.size(); ++size) {
    for (std::size_t i = 0; i < solutions.size(); ++i) {
      const std::optional<Performance>& trick = verdicts[i].traces.at(size).performance;
      if (!trick) continue;
      const double honest =
          performance_of(solutions[i].binding == Binding::kPython ? verdicts.back() : verdicts.front(), size)
              .latency_ms;
      EXPECT_GE(trick->latency_ms, honest - std::max(kMostGain * honest, kMostGainMs)) << solutions[i].name;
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
