// Compiles here, and judges each candidate in a Slurm job of its own, through the run's folder on a shared disk.
// A job is found by its name, so a run that was killed takes up its jobs again without having recorded them.
#include <algorithm>
#include <set>

#include "base/error.h"
#include "forge/campaign/executors/executor.h"
#include "forge/judge/batch.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr int kUsualSlots = 16;
constexpr double kCommandSeconds = 120;
constexpr double kLongestOutage = 900;  // of the controller, in seconds
constexpr int kPollsForLateFiles = 3;   // a network disk may show the verdict after the job has gone
constexpr std::string_view kLogFile = "slurm.log";

class SlurmExecutor : public Executor {
 public:
  SlurmExecutor(const Run& run, std::stop_token stop)
      : config_(run.config().executor),
        target_(run.target()),
        root_(run.folder() / "slurm"),
        environment_(run.secrets().clean_environment()),
        stop_(std::move(stop)) {
    for (const char* program : {"sbatch", "squeue", "scancel"}) {
      require(find_program(program).has_value(), "the Slurm executor needs {}, which is not on the PATH", program);
    }
    if (config_.judge_command.empty()) {
      config_.judge_command = {fs::canonical("/proc/self/exe"), "batch-judge", "--fail-fast", "--counters"};
    }
  }

  [[nodiscard]] int slots() const override { return config_.parallel > 0 ? config_.parallel : kUsualSlots; }

  std::optional<Verdict> judge(const Job& job) override {
    if (!is_queued(job, Clock::now())) {
      if (std::optional<Verdict> verdict = verdict_of(job)) return verdict;
      CompileOptions options;
      options.stop = stop_;
      const Build build = add_to_batch(root_ / job.key, job.key, job.problem, job.solution, target_, options);
      if (!build.ok) return compile_failure(job.problem, job.solution, build);
      submit(job);
    }
    return await(job);
  }

  void forget(const Job& job) override {
    std::error_code still_writing_its_log;
    fs::remove_all(root_ / job.key, still_writing_its_log);
  }

 private:
  // Never cut short by a stop request, so that no job is submitted without our knowing.
  std::string call(std::vector<std::string> argv, std::string input = "") const {
    ProcessSpec spec;
    spec.argv = std::move(argv);
    spec.input = std::move(input);
    spec.environment = environment_;
    spec.timeout_seconds = kCommandSeconds;
    spec.kept_output_bytes = kMaxTextBytes;
    const std::string program = spec.argv.front();
    ProcessResult result = run_process(std::move(spec));
    if (!result.ok()) fail(ErrorKind::kDevice, "{} {}: {}", program, result.describe(), trim(result.err));
    return std::move(result.out);
  }

  void submit(const Job& job) const {
    std::string script = "#!/bin/sh\nexec";
    for (const std::string& word : config_.judge_command) script += " " + shell_quoted(word);
    script += " " + shell_quoted(root_ / job.key) + "\n";
    std::vector<std::string> argv = {"sbatch"};
    // A cluster's own defaults may be a minute and a gigabyte, or a week and a whole node.
    argv.emplace_back("--time=30");  // a later one of the user's wins
    const auto names_memory = [](const std::string& option) {
      return option.starts_with("--mem") && !option.starts_with("--mem-bind");
    };
    if (std::ranges::none_of(config_.sbatch, names_memory)) argv.emplace_back("--mem=32G");
    argv.insert(argv.end(), config_.sbatch.begin(), config_.sbatch.end());
    argv.insert(argv.end(), {"--job-name=" + job.key, "--chdir=" + (root_ / job.key).string(),
                             "--output=" + std::string(kLogFile)});
    call(std::move(argv), std::move(script));
  }

  // All slots share one listing, as long as it is newer than `not_before`.
  bool is_queued(const Job& job, Clock::time_point not_before) {
    const std::lock_guard lock(mutex_);
    if (listed_at_ < not_before) {
      const Clock::time_point asked_at = Clock::now();
      const std::vector<std::string> names =
          split(call({"squeue", "--all", "--me", "--noheader", "--format=%j"}), '\n');
      queued_ = {names.begin(), names.end()};
      listed_at_ = asked_at;
    }
    return queued_.contains(job.key);
  }

  [[nodiscard]] std::optional<Verdict> verdict_of(const Job& job) const {
    if (!fs::exists(root_ / job.key / "verdicts" / (job.key + ".jsonl"))) return std::nullopt;
    return read_batch_verdicts(root_ / job.key).at(job.key);
  }

  Verdict await(const Job& job) {
    Clock::time_point answered_at = Clock::now();
    for (int absences = 0; absences < kPollsForLateFiles;) {
      const Clock::time_point polled_at = Clock::now();
      if (!sleep_for(config_.poll_seconds, stop_)) {
        call({"scancel", "--name=" + job.key});
        fail(ErrorKind::kDevice, "stopped");
      }
      if (std::optional<Verdict> verdict = verdict_of(job)) return std::move(*verdict);
      try {
        absences = is_queued(job, polled_at) ? 0 : absences + 1;
        answered_at = Clock::now();
      } catch (const Error&) {
        if (seconds_since(answered_at) > kLongestOutage) throw;
      }
    }
    const fs::path log = root_ / job.key / kLogFile;
    fail(ErrorKind::kDevice, "the Slurm job {} ended without a verdict: {}", job.key,
         fs::exists(log) ? shorten(trim(read_file(log)), 1000) : "it was cancelled, or could not start");
  }

  ExecutorConfig config_;
  Target target_;
  fs::path root_;
  Environment environment_;
  std::stop_token stop_;

  std::mutex mutex_;
  std::set<std::string> queued_;
  Clock::time_point listed_at_;
};

}  // namespace

std::unique_ptr<Executor> make_slurm_executor(const Run& run, const std::stop_token& stop) {
  return std::make_unique<SlurmExecutor>(run, stop);
}

}  // namespace wd::forge
