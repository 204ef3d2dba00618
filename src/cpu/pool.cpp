#include "cpu/pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <memory>
#include <mutex>

#include "base/cores.h"

namespace wd::cpu {
namespace {

// Waking a sleeper costs tens of microseconds, and a call's next pass usually comes sooner than this.
constexpr std::chrono::microseconds kSpinTime{100};

template <class Condition>
void spin_briefly_until(const Condition& holds) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!holds() && std::chrono::steady_clock::now() < deadline) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

// A host may flush subnormals on its own thread. Results must not depend on which thread took a task.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

// Lives on its caller's stack.
struct Job {
  TaskFunction function;
  const void* closure;
  int64_t tasks;
  int vacancies;
  std::atomic<int64_t> next_task = 0;
  std::atomic<int> helpers = 0;
  Job* next = nullptr;

  void drain() {
    const DefaultFloatMode mode;
    for (int64_t task = next_task++; task < tasks; task = next_task++) function(closure, task);
  }
};

class Pool {
 public:
  void run(Job& job) {
    post(job);
    job.drain();
    withdraw(job);
    const auto finished = [&] { return job.helpers == 0; };
    spin_briefly_until(finished);
    std::unique_lock lock(mutex_);
    helper_left_.wait(lock, finished);
  }

 private:
  void post(Job& job) {
    const std::scoped_lock lock(mutex_);
    while (workers_ < job.vacancies && start_worker()) ++workers_;
    job.next = jobs_;
    jobs_ = &job;
    ++posts_;
    for (int i = 0; i < job.vacancies; ++i) posted_.notify_one();
  }

  void withdraw(const Job& job) {
    const std::scoped_lock lock(mutex_);
    Job** link = &jobs_;
    while (*link != &job) link = &(*link)->next;
    *link = job.next;
  }

  // Workers leave signals to the host's threads. Where no more threads can be had, those there are do the work.
  bool start_worker() {
    sigset_t blocked;
    sigset_t saved;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &saved);
    pthread_t thread{};
    const auto entry = [](void* pool) -> void* { static_cast<Pool*>(pool)->work(); };
    const bool started = pthread_create(&thread, nullptr, entry, this) == 0;
    pthread_sigmask(SIG_SETMASK, &saved, nullptr);
    if (started) pthread_detach(thread);
    return started;
  }

  [[nodiscard]] Job* job_with_vacancy() const {
    Job* job = jobs_;
    while (job != nullptr && job->vacancies == 0) job = job->next;
    return job;
  }

  [[noreturn]] void work() {
    pthread_setname_np(pthread_self(), "warpdecode");
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [&] { return job_with_vacancy() != nullptr; });
      Job& job = *job_with_vacancy();
      --job.vacancies;
      ++job.helpers;
      lock.unlock();
      job.drain();
      lock.lock();
      job.vacancies = 0;
      --job.helpers;
      helper_left_.notify_all();
      if (job_with_vacancy() != nullptr) continue;
      const uint64_t seen = posts_;
      lock.unlock();
      spin_briefly_until([&] { return posts_ != seen; });
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable helper_left_;
  std::atomic<uint64_t> posts_ = 0;
  Job* jobs_ = nullptr;
  int workers_ = 0;
};

// Made as the library loads and never destroyed, so that no worker outlives it. A forked child has none of the workers,
// and perhaps a locked mutex, so it starts again with an empty pool in the same place.
Pool* make_pool() noexcept {
  alignas(Pool) static char storage[sizeof(Pool)];
  constexpr auto kConstruct = [] { std::construct_at(reinterpret_cast<Pool*>(storage)); };
  pthread_atfork(nullptr, nullptr, kConstruct);
  kConstruct();
  return std::launder(reinterpret_cast<Pool*>(storage));
}

Pool* const kPool = make_pool();

}  // namespace

void run_tasks(int threads, int64_t tasks, TaskFunction function, const void* closure) {
  if (threads == 0 && tasks > 1) threads = usable_cores();
  const int helpers = static_cast<int>(std::min<int64_t>(threads, tasks)) - 1;
  Job job{.function = function, .closure = closure, .tasks = tasks, .vacancies = helpers};
  if (helpers > 0 && kPool != nullptr) {  // null in another file's static initialiser
    kPool->run(job);
  } else {
    job.drain();
  }
}

}  // namespace wd::cpu
