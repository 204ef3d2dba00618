// The judge's side of a candidate's process, which is frozen except while it loads, prepares or is timed.
#pragma once

#include <memory>

#include "forge/judge/reference.h"
#include "forge/runner/protocol.h"

namespace wd::forge {

struct Call {
  double seconds = 0;       // as the runner reports it
  double wall_seconds = 0;  // by the judge's own clock
  bool device_timed = false;
  std::vector<std::string> kernels;
};

// Every fault of the candidate's throws a Refusal; a runner that cannot start throws wd::Error.
class Candidate {
 public:
  // Returns at once, while the process starts.
  Candidate(const Solution& solution, const Build& build, const Definition& definition, const JudgeOptions& options);
  void await_start();
  [[nodiscard]] bool started() const { return started_; }
  [[nodiscard]] bool alive() const { return alive_; }

  // Starts a workload, and its time limit. The descriptor must stay open until the first prepare.
  void use_arena(int fd, std::int64_t bytes);
  void prepare(const Survey& survey, const Placement& placement, const std::vector<double>& scalars);
  Call call();
  // That nothing has run since the call returned.
  void confirm();

 private:
  struct Answer {
    Reply reply;
    std::string text;
    double wall_seconds = 0;
  };

  Answer exchange(Request request, const std::string& body, int fd);
  Answer receive(std::uint64_t ticket, Clock::time_point start);
  void check_outcome(const Answer& answer);
  [[noreturn]] void report_silence();
  [[noreturn]] void end(Status status, const std::string& why);

  const JudgeOptions& options_;
  TempDir scratch_;
  Channel channel_;
  std::unique_ptr<Process> process_;
  bool started_ = false;
  bool alive_ = true;
  double seconds_left_;
  int new_arena_fd_ = -1;
  std::int64_t new_arena_bytes_ = 0;
};

}  // namespace wd::forge
