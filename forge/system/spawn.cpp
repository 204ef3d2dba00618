#include "forge/system/spawn.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <system_error>

#include "base/error.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr int kChannelFd = 3;

[[noreturn]] void fail_to_start(const std::string& program, int cause) {
  fail(ErrorKind::kInvalidArgument, "cannot run {}: {}", program, std::generic_category().message(cause));
}

// A copy clear of the child's 0 to 3, so that setting those up overwrites nothing.
Descriptor high_copy(int fd) {
  Descriptor copy(fcntl(fd, F_DUPFD_CLOEXEC, kChannelFd + 1));
  if (copy.get() < 0) fail_to_start("a program", errno);
  return copy;
}

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_to_start("a program", errno);
    const Descriptor first(ends[0]);
    const Descriptor second(ends[1]);
    read_end = high_copy(first.get());
    write_end = high_copy(second.get());
  }
  Descriptor read_end;
  Descriptor write_end;
};

// A file, unlike a pipe, takes any amount of input from a child that never reads it.
Descriptor file_holding(std::string_view content) {
  const Descriptor file(memfd_create("input", MFD_CLOEXEC));
  if (pwrite(file.get(), content.data(), content.size(), 0) != std::ssize(content)) fail_to_start("a program", errno);
  return high_copy(file.get());
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Everything that the child needs, made before the fork: after it, only system calls are safe.
class Launch {
 public:
  Launch(const ProcessSpec& spec, fs::path program)
      : spec_(spec), program_(std::move(program)), words_(spec.argv), input_(file_holding(spec.input)) {
    for (const auto& [name, value] : spec.environment) variables_.push_back(fmt::format("{}={}", name, value));
    argv_ = pointers_to(words_);
    envp_ = pointers_to(variables_);
    if (spec.channel_fd >= 0) channel_ = high_copy(spec.channel_fd);
  }

  Child start() {
    const pid_t pid = fork();
    if (pid < 0) fail_to_start(spec_.argv[0], errno);
    if (pid == 0) {
      if (set_descriptors() && set_limits()) execve(program_.c_str(), argv_.data(), envp_.data());
      const int cause = errno;
      _exit(write(failure_.write_end.get(), &cause, sizeof cause) < 0 ? 126 : 127);
    }
    failure_.write_end = {};
    int cause = 0;
    if (TEMP_FAILURE_RETRY(read(failure_.read_end.get(), &cause, sizeof cause)) > 0) {
      waitpid(pid, nullptr, 0);
      fail_to_start(spec_.argv[0], cause);
    }
    return {pid, std::move(out_.read_end), std::move(err_.read_end), std::move(lifeline_.write_end)};
  }

 private:
  [[nodiscard]] bool set_descriptors() const {
    const Pipe& errors = spec_.merge_output ? out_ : err_;
    if (setsid() < 0 || dup2(input_.get(), STDIN_FILENO) < 0 || dup2(out_.write_end.get(), STDOUT_FILENO) < 0 ||
        dup2(errors.write_end.get(), STDERR_FILENO) < 0) {
      return false;
    }
    const int inherited = spec_.channel_fd >= 0 ? kChannelFd + 1 : kChannelFd;
    if (spec_.channel_fd >= 0 && dup2(channel_.get(), kChannelFd) < 0) return false;
    if (close_range(inherited, ~0U, CLOSE_RANGE_CLOEXEC) != 0) {
      for (int fd = inherited; fd < FD_SETSIZE; ++fd) fcntl(fd, F_SETFD, FD_CLOEXEC);
    }
    // If the parent is killed, its end of this pipe closes, and the kernel sends SIGKILL to the whole group.
    const int lifeline = lifeline_.read_end.get();
    return fcntl(lifeline, F_SETFD, 0) == 0 && fcntl(lifeline, F_SETOWN, -getpid()) == 0 &&
           fcntl(lifeline, F_SETSIG, SIGKILL) == 0 && fcntl(lifeline, F_SETFL, O_ASYNC) == 0 &&
           (spec_.directory.empty() || chdir(spec_.directory.c_str()) == 0);
  }

  bool set_limits() {
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, nullptr);
    static_cast<void>(std::signal(SIGPIPE, SIG_DFL));
    const rlimit no_core = {0, 0};
    const rlimit file_size = {spec_.max_file_bytes, spec_.max_file_bytes};
    if (spec_.max_file_bytes != 0) setrlimit(RLIMIT_FSIZE, &file_size);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || setrlimit(RLIMIT_CORE, &no_core) != 0) return false;
    const sock_fprog program = {static_cast<std::uint16_t>(filter_.size() / sizeof(sock_filter)),
                                reinterpret_cast<sock_filter*>(filter_.data())};
    return filter_.empty() ||
           (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
  }

  const ProcessSpec& spec_;
  fs::path program_;
  std::vector<std::string> words_;
  std::vector<std::string> variables_;
  std::vector<char*> argv_;
  std::vector<char*> envp_;
  std::string filter_ = filter_program(spec_.filter);
  Descriptor input_;
  Descriptor channel_;
  Pipe out_;
  Pipe err_;
  Pipe failure_;
  Pipe lifeline_;
};

// The fields of /proc/PID/stat from the state on, or none if the process has gone.
std::vector<std::string> stat_fields(const fs::path& process) {
  const Descriptor file(open((process / "stat").c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 1024> buffer{};
  const ssize_t count = read(file.get(), buffer.data(), buffer.size());
  const std::string_view line(buffer.data(), count > 0 ? count : 0);
  const std::size_t name_end = line.rfind(") ");
  return name_end == std::string_view::npos ? std::vector<std::string>{} : split(line.substr(name_end + 2), ' ');
}

}  // namespace

Child spawn(const ProcessSpec& spec) {
  require(!spec.argv.empty(), "cannot run an empty command");
  const std::optional<fs::path> program = find_program(spec.argv[0]);
  if (!program) fail(ErrorKind::kInvalidArgument, "cannot run {}: no such program", spec.argv[0]);
  require(spec.directory.empty() || fs::is_directory(spec.directory), "{}: no such folder", spec.directory.string());
  return Launch(spec, *program).start();
}

GroupUsage usage_of_group(pid_t group) {
  constexpr std::size_t kThreadsField = 17;
  constexpr std::size_t kResidentField = 21;
  GroupUsage usage;
  std::error_code ignored;
  for (fs::directory_iterator entry("/proc", ignored), end; entry != end; entry.increment(ignored)) {
    const auto pid = static_cast<pid_t>(std::strtol(entry->path().filename().c_str(), nullptr, 10));
    if (pid == 0 || getpgid(pid) != group) continue;
    const std::vector<std::string> fields = stat_fields(entry->path());
    // A process whose first thread has ended shows as a zombie while the others run.
    if (fields.size() <= kResidentField || (fields[0] == "Z" && fields[kThreadsField] == "1")) continue;
    ++usage.processes;
    usage.awake += static_cast<int>(fields[0] == "R" || fields[0] == "S");
    usage.resident_bytes += std::stoull(fields[kResidentField]) * sysconf(_SC_PAGESIZE);
  }
  return usage;
}

}  // namespace wd::forge
