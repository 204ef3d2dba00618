// Where candidates are judged.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "forge/campaign/run.h"
#include "forge/campaign/threads.h"

namespace wd::forge {

// One measurement of one attempt.
struct Job {
  std::string key;  // the same after a restart, and unlike that of any other job of any run
  const Problem& problem;
  Solution solution;
};

std::string job_key(const std::string& run_id, const Attempt& attempt);

class Executor {
 public:
  virtual ~Executor() = default;

  // How many jobs it takes at once. Each comes from a thread of its own.
  [[nodiscard]] virtual int slots() const = 0;
  // The device's name, if that is known before any verdict.
  [[nodiscard]] virtual std::string hardware() const { return ""; }
  // Nothing if the verdict will be imported later. Throws if the job was lost through no fault of the candidate's.
  virtual std::optional<Verdict> judge(const Job& job) = 0;
  // The ledger has the verdict, so whatever was kept for a restart can go.
  virtual void forget(const Job& /*job*/) {}
};

// `stop` ends the jobs under way.
std::unique_ptr<Executor> make_executor(const Run& run, const std::stop_token& stop);
std::unique_ptr<Executor> make_local_executor(const Run& run, const std::stop_token& stop);
std::unique_ptr<Executor> make_slurm_executor(const Run& run, const std::stop_token& stop);
std::unique_ptr<Executor> make_offline_executor(const Run& run, const std::stop_token& stop);

// Feeds the ledger's queue to the executor until the threads are stopped. The caller holds the run's judge_lock().
void serve_queue(Run& run, const std::shared_ptr<Executor>& executor, ThreadGroup& threads);

}  // namespace wd::forge
