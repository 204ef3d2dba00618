#include "forge/judge/fixture.h"

#include "base/error.h"
#include "forge/judge/tools.h"
#include "forge/system/text.h"

namespace wd::forge {

fs::path gallery() { return fs::path(WD_SOURCE_DIR) / "tests/forge/judge/gallery"; }

const Problem& gallery_problem() {
  static const Problem problem = load_problem(gallery() / "problem");
  return problem;
}

Solution gallery_solution(const std::string& name) {
  Solution solution = load_solution(gallery() / name, gallery_problem().definition);
  const auto add = [&](const char* path, const char* file) {
    solution.sources.push_back({path, read_text(gallery() / file)});
  };
  if (contains(solution.sources[0].content, "tricks.cuh")) {
    add("tricks.cuh", "tricks.cuh");
    add("kernel.cuh", "honest/kernel.cuh");
  } else if (contains(solution.sources[0].content, "tricks.h")) {
    add("tricks.h", "tricks.h");
    add("rmsnorm.h", "honest/rmsnorm.cpp");
    solution.cflags = {"-O1", "-w"};
  }
  return solution;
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
