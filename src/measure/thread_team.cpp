#include "measure/thread_team.h"

#include <sched.h>

namespace wd::measure {

int usable_cores() {
  cpu_set_t cores{};
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

ThreadTeam::ThreadTeam(int size) : barrier_(size) {
  for (int member = 1; member < size; ++member) workers_.emplace_back([this, member] { serve(member); });
}

ThreadTeam::~ThreadTeam() {
  work_ = nullptr;
  barrier_.arrive_and_wait();
}

void ThreadTeam::run(const std::function<void(int)>& work) {
  work_ = &work;
  barrier_.arrive_and_wait();
  work(0);
  barrier_.arrive_and_wait();
}

void ThreadTeam::serve(int member) {
  for (barrier_.arrive_and_wait(); work_ != nullptr; barrier_.arrive_and_wait()) {
    (*work_)(member);
    barrier_.arrive_and_wait();
  }
}

}  // namespace wd::measure
