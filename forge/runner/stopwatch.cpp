#include "forge/runner/stopwatch.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <system_error>

#include "forge/runner/protocol.h"
#include "forge/system/channel.h"

namespace wd::forge {
namespace {

constexpr int kCalibratingCalls = 16;
constexpr int kWarmingCalls = 3;
constexpr int kPollMicroseconds = 50;
constexpr double kMostColdness = 3;  // over the usual overhead; a longer empty call was disturbed
constexpr double kResolution = 0.2;  // of the overhead

void return_at_once() {
  close(kRunnerChannelFd);
  do {
    await_go();
  } while (signal_return());
}

void await_empty(const TimedChild& empty) {
  if (!empty.await_stop()) throw std::runtime_error("the timer's empty process has ended");
}

double least_empty_call(TimedChild& empty, int calls) {
  double least = HUGE_VAL;
  for (int i = 0; i < calls; ++i) {
    least = std::min(least, empty.run());
    await_empty(empty);
  }
  return least;
}

bool has_threads(pid_t pid) {
  constexpr nlink_t kLinksWithOneThread = 3;
  struct stat status = {};
  return stat(("/proc/" + std::to_string(pid) + "/task").c_str(), &status) != 0 ||
         status.st_nlink > kLinksWithOneThread;
}

}  // namespace

TimedChild::TimedChild(const std::function<void()>& body) {
  std::array<int, 2> ends{};
  if (sched_getaffinity(0, sizeof cores_, &cores_) == 0 && pipe2(ends.data(), O_CLOEXEC) == 0) pid_ = fork();
  if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "starting a runner");
  if (pid_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // A batch process does not pre-empt its waker, which must first let it off the one core again.
    const sched_param none = {};
    sched_setscheduler(0, SCHED_BATCH, &none);
    dup2(ends[1], kReturnedFd);
    body();
    _exit(EXIT_FAILURE);
  }
  close(ends[1]);
  returned_ = Descriptor(ends[0]);
}

bool TimedChild::has_event(int kinds) const {
  siginfo_t info = {};
  return waitid(P_PID, pid_, &info, kinds) == 0 && info.si_pid != 0;
}

bool TimedChild::has_returned() const {
  pollfd byte = {returned_.get(), POLLIN, 0};
  return poll(&byte, 1, 0) > 0 && (byte.revents & POLLIN) != 0;
}

bool TimedChild::has_ended() const { return has_event(WEXITED | WNOHANG | WNOWAIT); }

bool TimedChild::has_stirred() const { return has_event(WSTOPPED | WCONTINUED | WNOHANG | WNOWAIT); }

bool TimedChild::await_stop() const { return has_event(WSTOPPED); }

bool TimedChild::watch_for_stop() const {
  while (!has_event(WSTOPPED | WNOHANG) && !has_returned() && !has_ended()) usleep(kPollMicroseconds);
  return !has_ended();
}

bool TimedChild::stop() const {
  do {
    kill(pid_, SIGSTOP);
    usleep(kPollMicroseconds);
  } while (!has_event(WSTOPPED | WNOHANG) && !has_ended());
  return !has_ended();
}

double TimedChild::run() {
  cpu_set_t here;
  CPU_ZERO(&here);
  CPU_SET(sched_getcpu(), &here);
  sched_setaffinity(0, sizeof here, &here);
  sched_setaffinity(pid_, sizeof here, &here);
  char byte = 0;
  const Clock::time_point start = Clock::now();
  kill(pid_, SIGCONT);
  sched_setaffinity(pid_, sizeof cores_, &cores_);
  TEMP_FAILURE_RETRY(read(returned_.get(), &byte, 1));
  return seconds_since(start);
}

Stopwatch::Stopwatch() : warmer_(return_at_once), twin_(return_at_once) {
  await_empty(warmer_);
  await_empty(twin_);
  usual_overhead_ = least_empty_call(warmer_, kCalibratingCalls);
  warmer_.unpin();
}

void Stopwatch::ready() {
  least_empty_call(twin_, 1);
  twin_.unpin();
}

double Stopwatch::time(TimedChild& child, const std::function<void()>& at_return) {
  least_empty_call(warmer_, kWarmingCalls);
  const double overhead = std::min(least_empty_call(twin_, 1), kMostColdness * usual_overhead_);
  const double span = child.run();
  at_return();
  // A second thread could work through the switch back to this process, so then that half counts.
  const bool threaded = child.stop() && has_threads(child.pid());
  child.unpin();
  return std::max(span - (threaded ? overhead / 2 : overhead), kResolution * overhead);
}

}  // namespace wd::forge
