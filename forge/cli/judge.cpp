// judge, and the two commands that split it over two hosts.
#include "forge/judge/judge.h"

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "forge/cli/judging.h"

namespace wd::forge {
namespace {

struct Settings {
  std::string problem;
  std::string solution;
  std::vector<std::string> solutions;
  std::string batch;
  std::string device = "auto";
  std::string arch;
  std::vector<std::string> workloads;
  bool held_out = false;
  JudgingSettings judging;
};

constexpr const char* kProblemHelp = "A folder with definition.json and workload.jsonl";
constexpr const char* kSolutionHelp = "A solution.json, a .cu, .cpp or .py file, or `reference`";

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
  Problem problem = settings.held_out ? load_held_out(settings.problem) : load_problem(settings.problem);
  keep_workloads(problem, settings.workloads);
  const Solution solution = solution_at(settings.solution, problem);
  require_data(problem);
  JudgeOptions options = options_from(settings.judging);
  const bool for_cpu = settings.device == "auto" && solution.uses("cpp") && !solution.needs_gpu();
  options.device = for_cpu ? Device::kCpu : resolve_device(settings.device);
  require(options.device == Device::kCuda || !solution.needs_gpu(), "{} is written in {}, which needs an NVIDIA GPU",
          settings.solution, solution.language());
  const Verdict verdict = Judge(options).judge(problem, solution);
  if (!settings.judging.json) print(describe(verdict, settings.judging));
  if (verdict.status() == Status::kInvalidReference) return kBadCall;
  return verdict.passed() ? 0 : 1;
}

int add_jobs(const Settings& settings) {
  const Problem problem = load_problem(settings.problem);
  const Target target = target_named(settings.arch);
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
  work_on_batch(settings.batch, settings.judging);
  if (settings.judging.prepare) return 0;
  const auto passed = [](const auto& job) { return job.second.passed(); };
  return std::ranges::all_of(read_batch_verdicts(settings.batch), passed) ? 0 : 1;
}

Action declare_judge(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  arguments.add("PROBLEM_DIR", settings->problem, kProblemHelp);
  arguments.add("SOLUTION", settings->solution, kSolutionHelp);
  arguments.add("--device", settings->device, "Where to run", {"auto", "cpu", "cuda"});
  arguments.add("--workload", settings->workloads, "Only the workloads whose uuid starts so; may be repeated");
  arguments.add("--held-out", settings->held_out, "Use the workloads of held_out.jsonl");
  add_judging_arguments(arguments, settings->judging);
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
  add_batch_arguments(arguments, settings->judging);
  add_judging_arguments(arguments, settings->judging);
  return [settings] { return judge_jobs(*settings); };
}

const Command kJudge("judge", "Compile, check, time and score a candidate", declare_judge);
const Command kBatchAdd("batch-add", "Compile candidates into a batch for another host", declare_batch_add);
const Command kBatchJudge("batch-judge", "Judge a batch's jobs that have no verdict yet", declare_batch_judge);

}  // namespace
}  // namespace wd::forge
