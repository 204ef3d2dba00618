#include "forge/system/process.h"

#include <poll.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <future>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "forge/system/channel.h"
#include "forge/system/spawn.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

using Seconds = std::chrono::duration<double>;
constexpr int kTickMs = 100;

// Keeps the start and the end of a stream.
class Capture {
 public:
  Capture(Descriptor source, std::size_t limit) : source_(std::move(source)), limit_(limit) {}

  [[nodiscard]] int fd() const { return source_.get(); }
  [[nodiscard]] std::uint64_t total() const { return total_; }
  [[nodiscard]] std::string text() const { return shorten(text_, limit_); }

  // Takes what is there, without blocking.
  bool read_some() {
    pollfd ready = {fd(), POLLIN, 0};
    if (poll(&ready, 1, 0) <= 0) return false;
    std::array<char, 65536> buffer;  // NOLINT(*-member-init): read fills it
    const ssize_t count = read(fd(), buffer.data(), buffer.size());
    if (count <= 0) {
      source_ = {};
      return false;
    }
    total_ += count;
    text_.append(buffer.data(), count);
    if (text_.size() / 4 > limit_) text_.erase(limit_, text_.size() - 2 * limit_);
    return true;
  }

  // Bounded, since a daemon that left the group may still be writing.
  void drain() {
    constexpr int kMostReads = 32;
    for (int i = 0; i < kMostReads && read_some(); ++i) {
    }
  }

 private:
  Descriptor source_;
  std::size_t limit_;
  std::string text_;
  std::uint64_t total_ = 0;
};

}  // namespace

// A thread that starts the child, since the child dies with the thread that forked it, and then enforces its limits.
class Process::Monitor {
 public:
  explicit Monitor(ProcessSpec spec) : spec_(std::move(spec)) {
    std::future<void> started = started_.get_future();
    thread_ = std::jthread([this] { run(); });
    started.get();
  }

  // Returns the group, or -1 if it has ended.
  pid_t signal_group(int signal) {
    const std::scoped_lock lock(mutex_);
    if (group_ > 0) ::kill(-group_, signal);
    return group_;
  }

  int freeze() {
    const Clock::time_point deadline = Clock::now() + std::chrono::seconds(2);
    GroupUsage usage;
    for (pid_t group = signal_group(SIGSTOP); group > 0 && Clock::now() < deadline; group = signal_group(SIGSTOP)) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
      usage = usage_of_group(group);
      if (usage.awake == 0) break;
    }
    return usage.processes;
  }

  // The member may have ended, and its number have passed to another program.
  void thaw(pid_t member) {
    const std::scoped_lock lock(mutex_);
    if (group_ > 0 && getpgid(member) == group_) ::kill(member, SIGCONT);
  }

  void end(Ending ending) {
    const std::scoped_lock lock(mutex_);
    if (group_ <= 0) return;
    if (!forced_) forced_ = ending;
    ::kill(-group_, SIGKILL);
  }

  [[nodiscard]] const std::shared_future<ProcessResult>& result() const { return result_; }

 private:
  void run() {
    Child child;
    try {
      child = spawn(spec_);
    } catch (...) {
      started_.set_exception(std::current_exception());
      return;
    }
    group_ = child.pid;
    started_.set_value();
    Capture out(std::move(child.out), spec_.kept_output_bytes);
    Capture err(std::move(child.err), spec_.kept_output_bytes);
    watch(child.pid, out, err);
    ProcessResult result = reap(child.pid);
    out.drain();
    err.drain();
    result.out = out.text();
    result.err = err.text();
    finished_.set_value(std::move(result));
  }

  // Leaves the child unreaped, so that its number cannot pass to another group while it is still signalled.
  static bool has_exited(pid_t pid) {
    siginfo_t info = {};
    return waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
  }

  void watch(pid_t pid, Capture& out, Capture& err) {
    const std::stop_callback on_stop(spec_.stop, [this] { end(Ending::kCancelled); });
    const Descriptor exit_event(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
    const Clock::time_point start = Clock::now();
    Clock::time_point last_survey = start;
    while (!has_exited(pid)) {
      std::array<pollfd, 3> events = {{{out.fd(), POLLIN, 0}, {err.fd(), POLLIN, 0}, {exit_event.get(), POLLIN, 0}}};
      poll(events.data(), events.size(), kTickMs);
      out.read_some();
      err.read_some();
      const Clock::time_point now = Clock::now();
      if (spec_.max_output_bytes != 0 && out.total() + err.total() > spec_.max_output_bytes) end(Ending::kOverOutput);
      if (spec_.timeout_seconds > 0 && now - start > Seconds(spec_.timeout_seconds)) end(Ending::kTimedOut);
      if (now - last_survey >= std::chrono::milliseconds(kTickMs)) {
        survey(pid);
        last_survey = now;
      }
    }
  }

  void survey(pid_t group) {
    if (spec_.max_memory_bytes == 0 && spec_.max_processes == 0) return;
    const GroupUsage usage = usage_of_group(group);
    if (spec_.max_memory_bytes != 0 && usage.resident_bytes > spec_.max_memory_bytes) end(Ending::kOverMemory);
    if (spec_.max_processes != 0 && usage.processes > spec_.max_processes) end(Ending::kOverProcesses);
  }

  ProcessResult reap(pid_t pid) {
    // Bounded, since a process stuck in a driver cannot be killed.
    const Clock::time_point deadline = Clock::now() + std::chrono::seconds(30);
    signal_group(SIGKILL);
    while (usage_of_group(pid).processes > 0 && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    const std::scoped_lock lock(mutex_);
    group_ = -1;
    int status = 0;
    waitpid(pid, &status, 0);
    ProcessResult result;
    result.code = WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status);
    result.ending = WIFEXITED(status) ? Ending::kExited : forced_.value_or(Ending::kSignalled);
    return result;
  }

  ProcessSpec spec_;
  std::mutex mutex_;
  pid_t group_ = -1;
  std::optional<Ending> forced_;
  std::promise<void> started_;
  std::promise<ProcessResult> finished_;
  std::shared_future<ProcessResult> result_ = finished_.get_future();
  std::jthread thread_;
};

Process::Process(ProcessSpec spec) : monitor_(std::make_unique<Monitor>(std::move(spec))) {}

Process::~Process() { monitor_->end(Ending::kCancelled); }

int Process::freeze() { return monitor_->freeze(); }

void Process::thaw(pid_t member) { monitor_->thaw(member); }

const ProcessResult& Process::wait() { return monitor_->result().get(); }

const ProcessResult& Process::kill(double grace_seconds) {
  monitor_->result().wait_for(Seconds(grace_seconds));
  monitor_->end(Ending::kCancelled);
  return wait();
}

ProcessResult run_process(ProcessSpec spec) { return Process(std::move(spec)).wait(); }

std::string ProcessResult::describe() const {
  switch (ending) {
    case Ending::kExited:
      return fmt::format("exited with status {}", code);
    case Ending::kSignalled: {
      const char* name = sigdescr_np(code);
      return fmt::format("was ended by signal {} ({})", code, name != nullptr ? name : "unknown");
    }
    case Ending::kTimedOut:
      return "ran out of time";
    case Ending::kOverMemory:
      return "went over its memory limit";
    case Ending::kOverOutput:
      return "printed more than its limit";
    case Ending::kOverProcesses:
      return "started too many processes";
    case Ending::kCancelled:
      break;
  }
  return "was stopped";
}

Environment current_environment() {
  Environment variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals != std::string_view::npos) variables.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return variables;
}

std::string variable(const std::string& name) { return current_environment()[name]; }

Environment variables_named(const std::vector<std::string>& names) {
  Environment all = current_environment();
  Environment named;
  for (const std::string& name : names) named.insert(all.extract(name));
  return named;
}

std::optional<fs::path> find_program(const std::string& name) {
  const std::vector<std::string> folders =
      contains(name, "/") ? std::vector<std::string>{""} : split(variable("PATH") + ":/usr/bin:/bin", ':');
  for (const std::string& folder : folders) {
    const fs::path path = fs::path(folder) / name;
    if (access(path.c_str(), X_OK) == 0 && !fs::is_directory(path)) return fs::absolute(path);
  }
  return std::nullopt;
}

}  // namespace wd::forge
