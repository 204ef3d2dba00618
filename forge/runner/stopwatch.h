// Times a child process from outside it, so that nothing which it does to itself can change the result.
//
// The child has stopped itself, and so has not seen its inputs. The time runs from the signal that continues it to
// the byte that it writes to a pipe. It wakes on this process's own core, where the two switches cost a steady few
// microseconds; waking an idle core costs far more, and varies. An empty twin shows what they cost, and that is
// taken off.
#pragma once

#include <sched.h>
#include <sys/types.h>

#include <functional>

#include "forge/system/descriptor.h"

namespace wd::forge {

class TimedChild {
 public:
  // Forks, and calls `body` in the child.
  explicit TimedChild(const std::function<void()>& body);

  [[nodiscard]] pid_t pid() const { return pid_; }
  // Each is false if it has ended instead. A child that continues itself could undo a stop before it is seen, so
  // only a trusted one is waited for; another is watched, until it stops or makes its call unasked.
  [[nodiscard]] bool await_stop() const;
  [[nodiscard]] bool watch_for_stop() const;
  [[nodiscard]] bool stop() const;
  // Whether it has been continued since then, as by a timer of its own.
  [[nodiscard]] bool has_stirred() const;
  [[nodiscard]] bool has_ended() const;
  // Returns once the child has written its byte, or has ended. It is still running.
  double run();
  // run() keeps this process on one core, so that a series of calls stays there. This lets it move again.
  void unpin() const { sched_setaffinity(0, sizeof cores_, &cores_); }

 private:
  [[nodiscard]] bool has_event(int kinds) const;
  [[nodiscard]] bool has_returned() const;

  pid_t pid_ = -1;
  Descriptor returned_;
  cpu_set_t cores_ = {};
};

class Stopwatch {
 public:
  // Make it before any untrusted code runs.
  Stopwatch();

  // Call it once the child has prepared, so that the twin has last run no earlier than the child has.
  void ready();
  // The seconds of one call. `at_return` looks at the outputs, and then the child is stopped.
  double time(TimedChild& child, const std::function<void()>& at_return);

 private:
  TimedChild warmer_;  // brings the kernel's paths into the caches
  TimedChild twin_;    // runs once a call, and so wakes as cold as the child does
  double usual_overhead_ = 0;
};

}  // namespace wd::forge
