#include "forge/campaign/threads.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <condition_variable>
#include <system_error>

#include "base/error.h"

namespace wd::forge {

bool sleep_for(double seconds, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds), [] { return false; });
  return !stop.stop_requested();
}

std::optional<Descriptor> try_lock(const fs::path& file) {
  Descriptor descriptor(open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (descriptor.get() >= 0 && flock(descriptor.get(), LOCK_EX | LOCK_NB) == 0) return descriptor;
  if (errno == EWOULDBLOCK) return std::nullopt;
  fail(ErrorKind::kBadFile, "{}: cannot be locked: {}", file.string(), std::generic_category().message(errno));
}

bool is_locked(const fs::path& file) {
  const Descriptor descriptor(open(file.c_str(), O_RDONLY | O_CLOEXEC));
  return flock(descriptor.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

ThreadGroup::ThreadGroup(const std::stop_token& parent) : relay_(parent, [this] { source_.request_stop(); }) {}

ThreadGroup::~ThreadGroup() { join(); }

void ThreadGroup::spawn(std::function<void()> body) {
  threads_.emplace_back([this, run = std::move(body)] {
    try {
      run();
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (!error_) error_ = std::current_exception();
      source_.request_stop();
    }
  });
}

void ThreadGroup::join() {
  source_.request_stop();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void ThreadGroup::finish() {
  join();
  if (error_) std::rethrow_exception(error_);
}

}  // namespace wd::forge
