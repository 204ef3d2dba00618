#include "forge/judge/fixture.h"

#include "base/error.h"
#include "forge/judge/tools.h"
#include "forge/system/text.h"

namespace wd::forge {

// Tests run side by side, and assert no time. The programs that they start inherit this.
const int kLoadIsIgnored = setenv("WARPFORGE_LOAD", "ignore", 1);

fs::path gallery() { return fs::path(WD_SOURCE_DIR) / "tests/forge/judge/gallery"; }

const Problem& gallery_problem() {
  static const Problem problem = load_problem(gallery() / "problem");
  return problem;
}

Solution gallery_solution(const std::string& name, Device device) {
  Solution solution = load_solution(gallery() / name, gallery_problem().definition);
  const auto add = [&](const char* path, const char* file) {
    solution.sources.push_back({path, read_text(gallery() / file)});
  };
  if (!contains(solution.sources[0].content, "tricks.h")) return solution;
  add("tricks.h", "tricks.h");
  if (device == Device::kCpu && !solution.needs_gpu()) {
    add("rmsnorm.h", "honest/rmsnorm.cpp");
    solution.cflags = {"-O1", "-w"};
    return solution;
  }
  add("tricks.cuh", "tricks.cuh");
  add("kernel.cuh", "honest/kernel.cuh");
  solution.languages = {"cuda_cpp"};
  solution.cuda_cflags = {"--extended-lambda", "-w"};
  solution.sources[0].path = solution.entry_file = fs::path(solution.entry_file).replace_extension(".cu");
  return solution;
}

Problem with_rows(const std::vector<std::int64_t>& rows) {
  Problem problem = gallery_problem();
  problem.workloads.assign(rows.size(), gallery_problem().workloads[0]);
  for (std::size_t i = 0; i < rows.size(); ++i) problem.workloads[i].axes["rows"] = rows[i];
  return problem;
}

std::vector<Verdict> judge_together(Judge& judge, Device device, const Problem& problem,
                                    const std::vector<Solution>& solutions) {
  const std::vector<Build> builds =
      compile_all(solutions, device_facts(device).target, {quick_options().cache_dir, 600, {}});
  std::vector<Contender> heat;
  for (std::size_t i = 0; i < solutions.size(); ++i) heat.push_back({solutions[i], builds[i], {}, {}});
  return judge.judge(problem, heat);
}

Solution cute_compiled_ahead() { return gallery_solution("honest/rmsnorm_cute.cpp"); }

JudgeOptions quick_options(Device device) {
  JudgeOptions options;
  options.device = device;
  options.cache_dir = runtime_dir().parent_path() / "warpforge-test-cache";
  options.compiled_baseline = false;
  options.min_calls = options.max_calls = device == Device::kCpu ? 5 : 20;
  return options;
}

Judge& shared_judge(Device device) {
  if (device == Device::kCuda) {
    static Judge on_gpu(quick_options(device));
    return on_gpu;
  }
  static Judge on_cpu(quick_options(device));
  return on_cpu;
}

Problem write_problem(const fs::path& folder, const std::string& members, const std::string& reference,
                      const std::string& workloads, const std::string& rules) {
  write_file(folder / "definition.json", fmt::format(R"({{"name": "test", {}, "reference": "import torch\n{}"}})",
                                                     members, join(split(reference, '\n'), "\\n")));
  write_file(folder / "workload.jsonl", workloads);
  if (!rules.empty()) write_file(folder / "warpforge.json", rules);
  return load_problem(folder);
}

Problem with_rules(const fs::path& folder, const std::string& rules) {
  copy_problem(gallery_problem(), folder);
  write_file(folder / "warpforge.json", rules);
  return load_problem(folder);
}

Performance performance_of(const Verdict& verdict, std::size_t workload) {
  const Trace& trace = verdict.traces.at(workload);
  if (!trace.performance) fail(ErrorKind::kInvalidArgument, "{}", to_table(verdict));
  return *trace.performance;
}

}  // namespace wd::forge
