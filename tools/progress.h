#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <string>
#include <utility>

namespace wd::cli {

// Says on standard error how far a long task has come. A terminal gets one line that is rewritten, a log a new one.
class Progress {
 public:
  explicit Progress(std::string task) : task_(std::move(task)) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (shown_ && on_terminal_) std::fputs("\r\033[K", stderr);
  }

  void show(int64_t done, int64_t total) {
    const Clock::time_point now = Clock::now();
    if (now - last_ < std::chrono::milliseconds(on_terminal_ ? 500 : 5000)) return;
    last_ = now;
    shown_ = true;
    std::fprintf(stderr, "%swarpdecode: %s, %d%%%s", on_terminal_ ? "\r" : "", task_.c_str(),
                 static_cast<int>(100 * done / total), on_terminal_ ? "" : "\n");
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::string task_;
  bool on_terminal_ = ::isatty(STDERR_FILENO) != 0;
  bool shown_ = false;
  Clock::time_point last_ = Clock::now();
};

}  // namespace wd::cli
