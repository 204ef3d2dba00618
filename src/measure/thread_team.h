#pragma once

#include <barrier>
#include <functional>
#include <thread>
#include <vector>

#include "base/cores.h"

namespace wd::measure {

// Threads that are started once, so that starting them is not part of a measurement.
class ThreadTeam {
 public:
  explicit ThreadTeam(int size);
  ThreadTeam(const ThreadTeam&) = delete;
  ThreadTeam& operator=(const ThreadTeam&) = delete;
  ~ThreadTeam();

  [[nodiscard]] int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls work(member) on every member, the caller among them, and waits for all. `work` must not throw.
  void run(const std::function<void(int)>& work);

 private:
  void serve(int member);

  std::barrier<> barrier_;
  const std::function<void(int)>* work_ = nullptr;  // null tells the workers to stop
  std::vector<std::jthread> workers_;
};

}  // namespace wd::measure
