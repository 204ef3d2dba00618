#include "cpu/pool.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <latch>
#include <thread>
#include <vector>

namespace wd::cpu {
namespace {

bool runs_each_task_once(int threads, int tasks) {
  std::vector<std::atomic<int>> runs(tasks);
  parallel_for(threads, tasks, [&](int64_t task) { ++runs[task]; });
  return std::ranges::all_of(runs, [](const std::atomic<int>& count) { return count == 1; });
}

// Returns only if that many threads are in tasks at once.
void meet(int threads) {
  std::latch everyone(threads);
  parallel_for(threads, threads, [&](int64_t /*task*/) { everyone.arrive_and_wait(); });
}

TEST(Pool, RunsEachTaskOnce) {
  for (const int threads : {0, 1, 2, 9}) {
    for (const int tasks : {0, 1, 2, 1000}) EXPECT_TRUE(runs_each_task_once(threads, tasks));
  }
}

TEST(Pool, UsesNoMoreThreadsThanAskedFor) {
  meet(6);
  std::vector<std::thread::id> runners(200);
  parallel_for(2, std::ssize(runners), [&](int64_t task) {
    runners[task] = std::this_thread::get_id();
    usleep(20);
  });
  std::ranges::sort(runners);
  EXPECT_LE(std::unique(runners.begin(), runners.end()) - runners.begin(), 2);
}

TEST(Pool, ServesManyCallersAtOnce) {
  std::vector<std::jthread> callers;
  for (int threads = 2; threads < 6; ++threads) {
    callers.emplace_back([threads] {
      for (int i = 0; i < 100; ++i) EXPECT_TRUE(runs_each_task_once(threads, 17));
    });
  }
}

TEST(Pool, HasWorkersAgainAfterAForkInMidCall) {
  meet(3);
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) parallel_for(3, 8, [](int64_t /*task*/) {});
  });
  for (int i = 0; i < 5; ++i) {
    usleep(1000);
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      meet(3);
      _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
}

}  // namespace
}  // namespace wd::cpu
