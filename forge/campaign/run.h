// A run's folder, as every command sees it.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <string>

#include "forge/campaign/config.h"
#include "forge/campaign/ledger/ledger.h"
#include "forge/campaign/secrets.h"
#include "forge/judge/tracer.h"

namespace wd::forge {

// A worker's name is also its folder's.
bool is_worker_name(const std::string& name);
inline constexpr std::string_view kWorkerNameRule =
    "a name has up to 64 letters, digits, '-' and '_', and \"manual\" is taken";

struct Submission {
  Id track = 0;
  std::string worker;
  std::string team;
  Solution solution;
  std::string note;
};

class Run {
 public:
  static constexpr std::string_view kLedgerFile = "ledger.sqlite";
  static constexpr std::size_t kMaxSolutionBytes = std::size_t{4} << 20;

  // Opens a run with the config that it was last started with. Throws if there is none in the folder.
  explicit Run(const fs::path& folder);
  // Creates the run if need be.
  Run(const fs::path& folder, Config config);

  static bool exists(const fs::path& folder);

  [[nodiscard]] const fs::path& folder() const { return folder_; }
  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const Secrets& secrets() const { return secrets_; }
  Ledger& ledger() { return ledger_; }
  Tracer& tracer() { return tracer_; }

  // Held by `warpforge run`; and by whichever process serves the queue of attempts.
  [[nodiscard]] fs::path run_lock() const { return folder_ / "run.lock"; }
  [[nodiscard]] fs::path judge_lock() const { return folder_ / "judge.lock"; }
  [[nodiscard]] bool is_offline() const { return config_.executor.kind == ExecutorConfig::Kind::kOffline; }
  [[nodiscard]] Target target() const;

  // Throws if the problem's files are no longer those that the run began with.
  const Problem& problem_of(Id track);
  Solution solution_of(Id attempt);
  // For the planner: each workable track's share of its model's time.
  std::map<Id, double> shares();

  // Queues a candidate. Throws wd::Error if it is too large, quotes a secret, or is in a language that its track does
  // not take.
  Admission submit(Submission submission);
  // Whether there is nothing more to wait for on this host.
  [[nodiscard]] bool is_at_rest(const Attempt& attempt) const;

  // Checks again after each notify(), and now and then for what other processes did. False once stop is requested.
  bool wait_until(const std::function<bool()>& done, const std::stop_token& stop);
  void notify();

 private:
  fs::path folder_;
  Ledger ledger_;
  Config config_;
  Secrets secrets_;
  Tracer tracer_;

  std::mutex problems_mutex_;
  std::map<Id, Problem> problems_;
  std::optional<std::map<Id, double>> shares_;

  std::mutex changes_mutex_;
  std::condition_variable_any changed_;
  std::uint64_t changes_ = 0;
};

}  // namespace wd::forge
