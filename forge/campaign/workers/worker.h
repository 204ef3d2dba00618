#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "forge/campaign/run.h"

namespace wd::forge {

// One worker's spell on one track.
struct Turn {
  Run& run;
  WorkerRecord worker;
  Track track;
  std::stop_token stop;

  [[nodiscard]] const Problem& problem() const { return run.problem_of(track.id); }

  struct Result {
    Attempt attempt;
    bool repeat = false;
  };
  // Waits for the verdict, unless that must be imported. Nothing if a budget is spent or the run is stopping.
  std::optional<Result> submit(Solution solution, std::string note) const;
  // Counts a reply or a turn that brought no new candidate.
  void miss(const std::string& cause) const;
};

// A fault that another try cannot mend, such as a wrong key. The worker retires.
class FinalFault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Worker {
 public:
  virtual ~Worker() = default;

  // Both return why the worker has nothing to offer on the track, or nothing if it has. work() may throw.
  virtual std::string objection(Run& /*run*/, const Track& /*track*/, const std::stop_token& /*stop*/) { return ""; }
  virtual std::string work(const Turn& turn) = 0;
};

// These throw wd::Error if the worker could never work, as when its key is not set.
std::unique_ptr<Worker> make_worker(const TeamConfig& team);
std::unique_ptr<Worker> make_search_worker(const TeamConfig& team);
std::unique_ptr<Worker> make_model_worker(const TeamConfig& team);
std::unique_ptr<Worker> make_agent_worker(const TeamConfig& team);

// The solutions in a folder, in name order: its .json, .cu, .cpp and .py files.
std::vector<fs::path> solution_files(const fs::path& folder);

}  // namespace wd::forge
