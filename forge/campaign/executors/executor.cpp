#include "forge/campaign/executors/executor.h"

#include <set>

#include "base/error.h"

namespace wd::forge {
namespace {

constexpr double kPauseAfterLoss = 1;  // seconds

// Which attempts are being judged is kept in memory only: after a kill they are simply queued.
class Dispatcher {
 public:
  Dispatcher(Run& run, std::shared_ptr<Executor> executor, std::stop_token stop)
      : run_(run), executor_(std::move(executor)), stop_(std::move(stop)), run_id_(run.ledger().run().id) {}

  void serve() {
    while (const std::optional<Attempt> attempt = claim()) {
      try {
        judge(*attempt);
      } catch (const BusyHost&) {
        throw;  // every other attempt would wait as long, so the run stops with them all still queued
      } catch (const std::exception& error) {
        if (!sleep_for(kPauseAfterLoss, stop_)) return;
        run_.ledger().record_loss(*attempt, run_.secrets().redact(error.what()));
      }
      release(*attempt);
      run_.notify();
    }
  }

 private:
  std::optional<Attempt> claim() {
    const std::lock_guard one_watcher(watch_mutex_);
    std::optional<Attempt> claimed;
    const auto try_claim = [&] {
      const std::lock_guard lock(claims_mutex_);
      for (Attempt& attempt : run_.ledger().attempts_in(stage::kQueued, static_cast<int>(claims_.size()) + 1)) {
        if (!claimed && claims_.insert(attempt.id).second) claimed = std::move(attempt);
      }
      return claimed.has_value();
    };
    run_.wait_until(try_claim, stop_);
    return claimed;
  }

  void release(const Attempt& attempt) {
    const std::lock_guard lock(claims_mutex_);
    claims_.erase(attempt.id);
  }

  void judge(const Attempt& attempt) {
    const Job job{job_key(run_id_, attempt), run_.problem_of(attempt.track), run_.solution_of(attempt.id)};
    const std::optional<Verdict> verdict = executor_->judge(job);
    if (!verdict) {
      run_.ledger().mark_exported(attempt);
      return;
    }
    run_.ledger().record_verdict(attempt, *verdict);
    executor_->forget(job);
  }

  Run& run_;
  std::shared_ptr<Executor> executor_;
  std::stop_token stop_;
  std::string run_id_;
  std::mutex watch_mutex_;
  std::mutex claims_mutex_;
  std::set<Id> claims_;
};

}  // namespace

std::string job_key(const std::string& run_id, const Attempt& attempt) {
  return fmt::format("wf-{}-{:06}-{}-{}", run_id, attempt.id, attempt.round, attempt.tries);
}

std::unique_ptr<Executor> make_executor(const Run& run, const std::stop_token& stop) {
  if (run.config().executor.kind == ExecutorConfig::Kind::kSlurm) return make_slurm_executor(run, stop);
  return run.is_offline() ? make_offline_executor(run, stop) : make_local_executor(run, stop);
}

void serve_queue(Run& run, const std::shared_ptr<Executor>& executor, ThreadGroup& threads) {
  const auto dispatcher = std::make_shared<Dispatcher>(run, executor, threads.token());
  for (int slot = 0; slot < executor->slots(); ++slot) threads.spawn([dispatcher] { dispatcher->serve(); });
}

}  // namespace wd::forge
