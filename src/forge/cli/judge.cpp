// judge, and the two commands that split it over two hosts.
#include "forge/judge/judge.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>

#include "base/error.h"
#include "forge/cli/command.h"
#include "forge/judge/batch.h"
#include "forge/system/sandbox.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

struct Settings {
  std::string problem;
  std::string solution;
  std::vector<std::string> solutions;
  std::string batch;
  std::string device = "auto";
  std::string arch;
  std::string baseline = "best";
  std::vector<std::string> workloads;
  int calls = JudgeOptions{}.max_calls;
  double timeout = JudgeOptions{}.timeout_seconds;
  double memory_gib = static_cast<double>(JudgeOptions{}.max_memory_bytes >> 30);
  bool fail_fast = false;
  bool json = false;
};

constexpr const char* kProblemHelp = "A folder with definition.json and workload.jsonl";
constexpr const char* kSolutionHelp = "A solution.json, a .cu, .cpp or .py file, or `reference`";

void add_judging_arguments(Arguments& arguments, Settings& settings) {
  arguments.add("--json", settings.json, "Print one SOL-ExecBench trace a line");
  arguments.add("--baseline", settings.baseline, "best: the faster of the eager and the compiled reference",
                {"best", "eager"});
  arguments.add("--calls", settings.calls, "The most timed calls for each workload");
  arguments.add("--timeout", settings.timeout, "Seconds for loading a candidate, and for each workload");
  arguments.add("--memory", settings.memory_gib, "GiB of host memory that a candidate may use");
  arguments.add("--fail-fast", settings.fail_fast, "Stop at a candidate's first failing workload");
}

void print(const std::string& text) {
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

JudgeOptions options_from(const Settings& settings) {
  require(settings.calls >= 1 && settings.calls <= 100000, "--calls must be from 1 to 100000, not {}", settings.calls);
  require(settings.timeout > 0 && settings.timeout <= 1e6, "--timeout must be over 0 and at most 1e6, not {}",
          settings.timeout);
  require(settings.memory_gib >= 0.01 && settings.memory_gib <= 1e6, "--memory must be from 0.01 to 1e6, not {}",
          settings.memory_gib);
  JudgeOptions options;
  options.compiled_baseline = settings.baseline == "best";
  options.max_calls = settings.calls;
  options.timeout_seconds = settings.timeout;
  options.max_memory_bytes = static_cast<std::uint64_t>(settings.memory_gib * 0x1p30);
  options.stop_at_failure = settings.fail_fast;
  options.stop = interruption();
  options.on_trace = [json = settings.json](const Trace& trace) {
    if (json) print(to_json(trace) + "\n");
    if (!json && isatty(STDERR_FILENO) != 0) {
      fmt::print(stderr, "{} {}\n", printable(trace.workload_uuid), name_of(trace.status));
    }
  };
  if (sandbox_kind() != "bubblewrap") {
    fmt::print(stderr, "warpforge: bubblewrap is missing or not allowed here, so candidates can reach your files\n");
  }
  return options;
}

Solution solution_at(const std::string& path, const Problem& problem) {
  return path == "reference" ? reference_solution(problem.definition) : load_solution(path, problem.definition);
}

void keep_workloads(Problem& problem, const std::vector<std::string>& prefixes) {
  if (prefixes.empty()) return;
  std::vector<Workload> kept;
  for (const std::string& prefix : prefixes) {
    const std::size_t before = kept.size();
    std::ranges::copy_if(problem.workloads, std::back_inserter(kept),
                         [&](const Workload& workload) { return workload.uuid.starts_with(prefix); });
    require(kept.size() > before, "--workload: no workload's uuid starts with \"{}\"", prefix);
  }
  problem.workloads = std::move(kept);
}

int judge(const Settings& settings) {
  Problem problem = load_problem(settings.problem);
  keep_workloads(problem, settings.workloads);
  const Solution solution = solution_at(settings.solution, problem);
  require_data(problem);
  JudgeOptions options = options_from(settings);
  const bool for_cpu = settings.device == "auto" && solution.uses("cpp") && !solution.needs_gpu();
  options.device = for_cpu ? Device::kCpu : resolve_device(settings.device);
  require(options.device == Device::kCuda || !solution.needs_gpu(), "{} is written in {}, which needs an NVIDIA GPU",
          settings.solution, solution.language());
  const Verdict verdict = Judge(options).judge(problem, solution);
  if (!settings.json) print(to_table(verdict));
  return verdict.passed() ? 0 : 1;
}

int add_jobs(const Settings& settings) {
  const Problem problem = load_problem(settings.problem);
  Target target = {Device::kCuda, settings.arch};
  if (settings.arch.empty()) target = device_facts(resolve_device("auto")).target;
  if (settings.arch == "cpu") target = {};
  std::vector<Solution> solutions;
  for (const std::string& path : settings.solutions) solutions.push_back(solution_at(path, problem));
  CompileOptions options;
  options.stop = interruption();
  const std::vector<Build> builds = compile_all(solutions, target, options);
  int status = 0;
  for (std::size_t i = 0; i < solutions.size(); ++i) {
    const std::string id = job_name(problem, solutions[i]);
    const bool added = add_to_batch(settings.batch, id, problem, solutions[i], target, options).ok;
    print(added ? id + "\n" : fmt::format("{} did not compile:\n{}\n", settings.solutions[i], builds[i].log));
    if (!added) status = 1;
  }
  return status;
}

int judge_jobs(const Settings& settings) {
  judge_batch(settings.batch, options_from(settings), [&](const std::string& id, const Verdict& verdict) {
    if (!settings.json) print(fmt::format("{}\n{}\n", id, to_table(verdict)));
  });
  const auto passed = [](const auto& job) { return job.second.passed(); };
  return std::ranges::all_of(read_batch_verdicts(settings.batch), passed) ? 0 : 1;
}

Action declare_judge(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  arguments.add("PROBLEM_DIR", settings->problem, kProblemHelp);
  arguments.add("SOLUTION", settings->solution, kSolutionHelp);
  arguments.add("--device", settings->device, "Where to run", {"auto", "cpu", "cuda"});
  arguments.add("--workload", settings->workloads, "Only the workloads whose uuid starts so; may be repeated");
  add_judging_arguments(arguments, *settings);
  return [settings] { return judge(*settings); };
}

Action declare_batch_add(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  arguments.add("BATCH_DIR", settings->batch, "The batch, made if it is new");
  arguments.add("PROBLEM_DIR", settings->problem, kProblemHelp);
  arguments.add("SOLUTION", settings->solutions, kSolutionHelp);
  arguments.add("--arch", settings->arch, "The judging host's device, such as sm_90a or cpu; by default this host's");
  return [settings] { return add_jobs(*settings); };
}

Action declare_batch_judge(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  arguments.add("BATCH_DIR", settings->batch, "The batch; verdicts are written into it");
  add_judging_arguments(arguments, *settings);
  return [settings] { return judge_jobs(*settings); };
}

const Command kJudge("judge", "Compile, check, time and score a candidate", declare_judge);
const Command kBatchAdd("batch-add", "Compile candidates into a batch for another host", declare_batch_add);
const Command kBatchJudge("batch-judge", "Judge a batch's jobs that have no verdict yet", declare_batch_judge);

}  // namespace
}  // namespace wd::forge
