#include "forge/campaign/executors/offline.h"

#include <algorithm>

#include "base/error.h"
#include "forge/campaign/executors/executor.h"
#include "forge/judge/batch.h"

namespace wd::forge {
namespace {

// Only compiles, so that a worker hears of a compiler error at once. The export then finds the build in the cache.
class OfflineExecutor : public Executor {
 public:
  OfflineExecutor(const Run& run, const std::stop_token& stop)
      : target_(run.target()), slots_(run.config().executor.parallel) {
    if (slots_ == 0) slots_ = static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
    options_.stop = stop;
  }

  [[nodiscard]] int slots() const override { return slots_; }

  std::optional<Verdict> judge(const Job& job) override {
    const Build build = compile(job.solution, target_, options_);
    if (build.ok) return std::nullopt;
    return compile_failure(job.problem, job.solution, build);
  }

 private:
  Target target_;
  int slots_;
  CompileOptions options_;
};

}  // namespace

std::unique_ptr<Executor> make_offline_executor(const Run& run, const std::stop_token& stop) {
  return std::make_unique<OfflineExecutor>(run, stop);
}

std::vector<Attempt> awaiting_verdicts(Ledger& ledger) {
  std::vector<Attempt> attempts;
  ledger.snapshot([&] {
    attempts = ledger.attempts_in(stage::kQueued);
    for (Attempt& attempt : ledger.attempts_in(stage::kExported)) attempts.push_back(std::move(attempt));
  });
  return attempts;
}

int export_batch(Run& run, const fs::path& batch, bool twice, const std::stop_token& stop) {
  require(run.is_offline(), "{}: this run's executor is not \"offline\"", run.folder().string());
  Ledger& ledger = run.ledger();
  const std::string run_id = ledger.run().id;
  CompileOptions options;
  options.stop = stop;
  int exported = 0;
  for (const Attempt& attempt : awaiting_verdicts(ledger)) {
    const Problem& problem = run.problem_of(attempt.track);
    const Solution solution = run.solution_of(attempt.id);
    if (const std::string key = job_key(run_id, attempt); !has_job(batch, key)) {
      const Build build = add_to_batch(batch, key, problem, solution, run.target(), options);
      if (!build.ok) {
        ledger.record_verdict(attempt, compile_failure(problem, solution, build));
        continue;
      }
    }
    Attempt again = attempt;
    again.round = 2;
    again.tries = 0;
    if (twice && attempt.round == 1 && !has_job(batch, job_key(run_id, again))) {
      add_to_batch(batch, job_key(run_id, again), problem, solution, run.target(), options);
    }
    ledger.mark_exported(attempt);
    ++exported;
  }
  return exported;
}

Import import_batch(Run& run, const fs::path& batch) {
  if (!fs::is_directory(batch / "verdicts")) {
    fail(ErrorKind::kBadFile, "{}: it has no verdicts folder; `warpforge batch-judge` writes one", batch.string());
  }
  Ledger& ledger = run.ledger();
  const std::string run_id = ledger.run().id;
  std::map<std::string, Verdict> verdicts = read_batch_verdicts(batch);
  Import import;
  // A verdict can call for a second measurement that the batch already holds.
  for (bool progress = true; progress;) {
    std::multimap<double, Attempt> fastest_first;  // so that only a real contender is measured again
    for (Attempt& attempt : awaiting_verdicts(ledger)) {
      const auto found = verdicts.find(job_key(run_id, attempt));
      if (found != verdicts.end()) fastest_first.emplace(found->second.latency_ms(), std::move(attempt));
    }
    for (const auto& [latency, attempt] : fastest_first) {
      const auto entry = verdicts.extract(job_key(run_id, attempt));
      ++(ledger.record_verdict(attempt, entry.mapped()) ? import.recorded : import.ignored);
    }
    progress = !fastest_first.empty();
  }
  import.ignored += static_cast<int>(verdicts.size());
  return import;
}

}  // namespace wd::forge
