#include "forge/judge/batch.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>

#include "base/error.h"
#include "forge/judge/lanes.h"
#include "forge/judge/recipe.h"
#include "forge/judge/trial.h"
#include "forge/problem/json.h"

namespace wd::forge {
namespace {

// Each candidate's process holds about 0.6 GB of a GPU for as long as its heat lasts.
constexpr std::size_t kLargestHeat = 8;

bool is_id_character(unsigned char c) { return std::isalnum(c) != 0 || c == '.' || c == '_' || c == '-'; }

bool is_id(const std::string& id) {
  return !id.empty() && id.size() <= 200 && id[0] != '.' && std::ranges::all_of(id, is_id_character);
}

fs::path verdict_file(const fs::path& batch, const std::string& id) { return batch / "verdicts" / (id + ".jsonl"); }

// The traces of a job whose heat has not ended.
fs::path progress_file(const fs::path& batch, const std::string& id) { return batch / "jobs" / id / "progress.jsonl"; }

// Nothing if it was made on another kind of device, since one verdict must not mix two.
Verdict progress_in(const fs::path& file, const JudgeOptions& options) {
  if (!fs::exists(file)) return {};
  const Verdict verdict = parse_verdict(read_text(file), file);
  return verdict.traces.front().hardware == device_facts(options.device, options.gpu).name ? verdict : Verdict{};
}

struct Job {
  std::string id;
  fs::path problem;
  Solution solution;
  Device device = Device::kCpu;
  std::string abi;  // of its library
};

Job read_job(const fs::path& batch, const std::string& id) {
  const fs::path folder = batch / "jobs" / id;
  const Field job = Field::parse(read_text(folder / "job.json"), folder / "job.json");
  if (job["version"].count() != 1) job["version"].reject("only version 1 is known");
  if (!is_id(job["problem"].text())) job["problem"].reject("not a folder's name");
  return {id, batch / "problems" / job["problem"].text(),
          parse_solution(read_text(folder / "solution.json"), folder / "solution.json"),
          job["device"].text() == "cuda" ? Device::kCuda : Device::kCpu, job["abi"].text()};
}

std::vector<Job> open_jobs(const fs::path& batch) {
  if (!fs::is_directory(batch / "jobs")) fail(ErrorKind::kBadFile, "{}: not a batch: it has no jobs/", batch.string());
  std::vector<std::string> ids;
  for (const auto& entry : fs::directory_iterator(batch / "jobs")) {
    const std::string id = entry.path().filename();
    if (has_job(batch, id) && !fs::exists(verdict_file(batch, id))) ids.push_back(id);
  }
  std::ranges::sort(ids);
  std::vector<Job> jobs;
  jobs.reserve(ids.size());
  for (const std::string& id : ids) jobs.push_back(read_job(batch, id));
  return jobs;
}

std::vector<Build> build_here(const std::vector<Solution>& solutions, const JudgeOptions& options) {
  CompileOptions compiling;
  compiling.cache_dir = options.cache_dir;
  compiling.stop = options.stop;
  return compile_all(solutions, device_facts(options.device, options.gpu).target, compiling);
}

// The library that came with each job, or else one built here. All are built before anything is timed.
std::vector<Build> builds_for(const fs::path& batch, const std::vector<Job>& jobs, const JudgeOptions& options) {
  const Target& target = device_facts(options.device, options.gpu).target;
  std::vector<Build> builds(jobs.size());
  std::vector<Solution> unbuilt;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const fs::path library = batch / "jobs" / jobs[i].id / kLibraryName;
    builds[i].ok = fs::exists(library) && jobs[i].abi == abi_of(jobs[i].solution, target);
    builds[i].library = library;
    if (const fs::path usage = library.parent_path() / kResourcesName; fs::exists(usage))
      builds[i].resources = read_text(usage);
    if (!builds[i].ok) unbuilt.push_back(jobs[i].solution);
  }
  const std::vector<Build> fresh = build_here(unbuilt, options);
  auto next = fresh.begin();
  for (Build& build : builds) {
    if (!build.ok) build = *next++;
  }
  return builds;
}

struct Heat {
  Problem problem;
  std::vector<std::string> ids;
  std::vector<Contender> contenders;
};

// In the order of `first`. Then the longest go first, so that no lane is left to finish one alone.
std::vector<Heat> heats_of(const fs::path& batch, const JudgeOptions& options, const std::vector<std::string>& first) {
  std::vector<Job> jobs = open_jobs(batch);
  std::erase_if(jobs, [&](const Job& job) { return job.device != options.device; });
  if (jobs.empty()) return {};
  const std::vector<Build> builds = builds_for(batch, jobs, options);
  std::vector<Heat> heats;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    auto heat = std::ranges::find_if(heats, [&](const Heat& one) {
      return one.problem.directory == jobs[i].problem && one.ids.size() < kLargestHeat;
    });
    if (heat == heats.end()) heat = heats.insert(heat, {load_problem(jobs[i].problem), {}, {}});
    heat->ids.push_back(jobs[i].id);
    const fs::path progress = progress_file(batch, jobs[i].id);
    const auto save = [progress](const Verdict& so_far) { write_file(progress, to_jsonl(so_far)); };
    heat->contenders.push_back({jobs[i].solution, builds[i], progress_in(progress, options), save});
  }
  std::ranges::stable_sort(heats, {}, [&](const Heat& heat) {
    const auto is_named = [&](const std::string& prefix) { return heat.problem.definition.name.starts_with(prefix); };
    return std::pair(std::ranges::find_if(first, is_named) - first.begin(), -std::ssize(heat.problem.workloads));
  });
  return heats;
}

void share_out(const std::vector<Heat>& heats, const JudgeOptions& options, const BatchOptions& how,
               const std::function<void(Judge&, const Heat&)>& work) {
  require(how.lanes >= 1, "there must be at least one lane");
  if (heats.empty()) return;
  std::atomic<std::size_t> next = 0;
  bool ready = false;
  run_lanes(std::min<std::size_t>(how.lanes, heats.size()), [&](const Exclusively& alone) {
    JudgeOptions own = options;
    own.alone = [&](const std::function<void()>& timing) {
      alone([&] {
        if (!std::exchange(ready, true) && how.on_ready) how.on_ready();
        timing();
      });
    };
    Judge judge(own);
    for (std::size_t i = next++; i < heats.size(); i = next++) work(judge, heats[i]);
  });
}

JudgeOptions on_device(JudgeOptions options, Device device) {
  options.device = device;
  return options;
}

}  // namespace

std::string job_name(const Problem& problem, const Solution& solution) {
  std::string name = fmt::format("{:.60}-{:.60}-{:.8}", problem.definition.name, solution.name,
                                 sha256(problem.digest + digest_of(solution)));
  std::ranges::replace_if(name, [](char c) { return !is_id_character(c) || c == '.'; }, '_');
  return name.substr(name.size() - std::min<std::size_t>(name.size(), 200));
}

Build add_to_batch(const fs::path& batch, const std::string& id, const Problem& problem, const Solution& solution,
                   const Target& target, const CompileOptions& options) {
  require(is_id(id), "\"{}\" cannot name a job: use up to 200 letters, digits, '.', '_' and '-'", id);
  require_data(problem);
  Build build = compile(solution, target, options);
  if (!build.ok) return build;
  const std::string problem_name = problem.digest.substr(0, 16);
  if (const fs::path copy = batch / "problems" / problem_name; !fs::exists(copy)) {
    const TempDir staging(batch / "problems");
    copy_problem(problem, staging.path() / problem_name);
    std::error_code copied_meanwhile;
    fs::rename(staging.path() / problem_name, copy, copied_meanwhile);
  }
  const fs::path folder = batch / "jobs" / id;
  fs::remove_all(folder);
  fs::remove(verdict_file(batch, id));
  write_file(folder / "solution.json", to_json(solution));
  if (!build.library.empty()) fs::copy_file(build.library, folder / kLibraryName);
  if (!build.resources.empty()) write_file(folder / kResourcesName, build.resources);
  // Last, since it marks the job as whole.
  write_file(folder / "job.json",
             fmt::format("{{\"version\": 1, \"problem\": \"{}\", \"device\": \"{}\", \"abi\": \"{}\"}}\n", problem_name,
                         target.device == Device::kCuda ? "cuda" : "cpu", abi_of(solution, target)));
  return build;
}

void judge_batch(const fs::path& batch, const JudgeOptions& options, const BatchOptions& how) {
  std::mutex reporting;
  for (const Device device : {Device::kCpu, Device::kCuda}) {
    const JudgeOptions own = on_device(options, device);
    share_out(heats_of(batch, own, how.first), own, how, [&](Judge& judge, const Heat& heat) {
      // All sizes at once, or every step of every lane would wait for some lane's compiler.
      if (how.lanes > 1 && compiles_baseline(heat.problem, own)) judge.compile_baseline(heat.problem);
      const std::vector<Verdict> verdicts = judge.judge(heat.problem, heat.contenders);
      const std::scoped_lock lock(reporting);
      for (std::size_t i = 0; i < verdicts.size(); ++i) {
        write_file(verdict_file(batch, heat.ids[i]), to_jsonl(verdicts[i]));
        fs::remove(progress_file(batch, heat.ids[i]));
        if (how.on_verdict) how.on_verdict(heat.ids[i], verdicts[i]);
      }
    });
  }
}

void prepare_batch(const fs::path& batch, const JudgeOptions& options, const BatchOptions& how) {
  for (const Device device : {Device::kCpu, Device::kCuda}) {
    const JudgeOptions own = on_device(options, device);
    std::vector<Heat> heats;  // one for each workload, since each size is compiled apart
    std::vector<Solution> baselines;
    std::set<fs::path> seen;
    for (const Heat& heat : heats_of(batch, own, how.first)) {
      if (!seen.insert(heat.problem.directory).second) continue;
      if (heat.problem.rules.baseline) baselines.push_back(*heat.problem.rules.baseline);
      if (!compiles_baseline(heat.problem, own)) continue;
      for (const Workload& workload : heat.problem.workloads) {
        heats.emplace_back(Heat{heat.problem, {}, {}}).problem.workloads = {workload};
      }
    }
    if (!baselines.empty()) build_here(baselines, own);
    share_out(heats, own, how, [](Judge& judge, const Heat& heat) { judge.compile_baseline(heat.problem); });
  }
}

bool has_job(const fs::path& batch, const std::string& id) { return fs::exists(batch / "jobs" / id / "job.json"); }

std::map<std::string, Verdict> read_batch_verdicts(const fs::path& batch) {
  std::map<std::string, Verdict> verdicts;
  if (!fs::is_directory(batch / "verdicts")) return verdicts;
  for (const auto& entry : fs::directory_iterator(batch / "verdicts")) {
    if (entry.path().extension() != ".jsonl") continue;
    verdicts[entry.path().stem()] = parse_verdict(read_text(entry.path()), entry.path());
  }
  return verdicts;
}

}  // namespace wd::forge
