// The judge's side of a runner and its supervisor. They are frozen except while they load, prepare or are timed.
#pragma once

#include <memory>

#include "forge/judge/reference.h"
#include "forge/runner/protocol.h"

namespace wd::forge {

struct Call {
  double seconds = 0;       // by a timer that no candidate's host code can reach
  double wall_seconds = 0;  // by the judge's own clock
  bool device_timed = false;
  std::vector<std::string> kernels;
};

enum class Role : std::uint8_t {
  kCandidate,  // timed from outside, by its supervisor
  kBaseline,   // the problem's own, which times itself as the reference does
  kReplayer,   // holds no solution, and times a candidate's recorded launches
  kProfiler,   // a replayer that reads the hardware's counters, apart so that it can change no time
};

// Every fault of the candidate's throws a Refusal; a runner that cannot start throws wd::Error.
class Candidate {
 public:
  // Returns at once, while the process starts.
  Candidate(Role role, const Solution& solution, const Build& build, const Definition& definition,
            const JudgeOptions& options);
  void await_start();
  [[nodiscard]] bool started() const { return started_; }
  // A runner that was left prepared would make its call on whatever the arena holds next.
  [[nodiscard]] bool usable() const { return alive_ && !prepared_; }

  // The descriptor must stay open until the first prepare.
  void use_arena(int fd, std::int64_t bytes);
  void renew_time_limit() { seconds_left_ = options_.timeout_seconds; }
  void prepare(const Survey& survey, const Placement& placement, const std::vector<double>& scalars, bool record);
  Call call();
  // That nothing has run since the call returned.
  void confirm();

  std::string recording();                  // of the last call
  void load(const std::string& recording);  // kReplayer and kProfiler
  std::string count();                      // kProfiler, in place of call()

 private:
  struct Answer {
    Reply reply;
    std::string text;
    double wall_seconds = 0;
  };

  Answer exchange(Request::Kind kind, const std::string& body = "", int fd = -1);
  Answer receive(Clock::time_point start);
  void check_outcome(const Answer& answer);
  [[noreturn]] void report_silence();
  [[noreturn]] void end(Status status, const std::string& why);

  Role role_;
  const JudgeOptions& options_;
  TempDir scratch_;
  Channel channel_;
  std::unique_ptr<Process> process_;
  pid_t supervisor_ = 0;
  Request request_;
  bool started_ = false;
  bool alive_ = true;
  bool prepared_ = false;
  double seconds_left_;
  int new_arena_fd_ = -1;
  std::int64_t new_arena_bytes_ = 0;
};

}  // namespace wd::forge
