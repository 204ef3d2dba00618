#include "measure/thread_team.h"

namespace wd::measure {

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
