#include "base/cores.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <limits>
#include <thread>

#include "base/numbers.h"

namespace wd {
namespace {

// A container's limit. The file says "max" where there is none.
int cgroup_cores() {
  int64_t quota = 0;
  int64_t period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;
  constexpr int kUnlimited = std::numeric_limits<int>::max();
  return quota > 0 && period > 0 ? static_cast<int>(std::min<int64_t>(ceil_div(quota, period), kUnlimited))
                                 : kUnlimited;
}

}  // namespace

int usable_cores() {
  // Not a guarded static: a fork while another thread held the guard would hang the child.
  static constinit std::atomic<int> quota{0};
  if (quota == 0) quota = cgroup_cores();
  cpu_set_t mask;
  const int cores = sched_getaffinity(0, sizeof mask, &mask) == 0
                        ? CPU_COUNT(&mask)
                        : static_cast<int>(std::thread::hardware_concurrency());
  return std::clamp(cores, 1, quota.load());
}

}  // namespace wd
