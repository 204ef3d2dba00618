#pragma once

#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>
#include <vector>

#include "forge/system/channel.h"
#include "forge/system/files.h"

namespace wd::forge {

// False if a stop request cut it short.
bool sleep_for(double seconds, const std::stop_token& stop);

// Holds the lock until it is closed or the process dies. Nothing if another holds it.
std::optional<Descriptor> try_lock(const fs::path& file);

// Needs no right to write.
bool is_locked(const fs::path& file);

// Threads that stop together: when the owner says so, when `parent` does, or when one of them throws.
class ThreadGroup {
 public:
  explicit ThreadGroup(const std::stop_token& parent);
  ThreadGroup(const ThreadGroup&) = delete;
  ThreadGroup& operator=(const ThreadGroup&) = delete;
  ~ThreadGroup();

  void spawn(std::function<void()> body);
  [[nodiscard]] std::stop_token token() const { return source_.get_token(); }
  // Stops and joins them all, then throws what the first to fail threw.
  void finish();

 private:
  void join();

  std::stop_source source_;
  std::stop_callback<std::function<void()>> relay_;
  std::mutex mutex_;
  std::exception_ptr error_;
  std::vector<std::thread> threads_;
};

}  // namespace wd::forge
