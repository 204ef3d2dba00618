#include "base/load.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>

namespace wd {
namespace {

constexpr double kIdleShareOfEach = 0.005;

cpu_set_t own_cores() {
  cpu_set_t cores = {};
  sched_getaffinity(0, sizeof cores, &cores);
  return cores;
}

}  // namespace

double busy_core_seconds(const std::string& stat) {
  const cpu_set_t cores = own_cores();
  double ticks = 0;
  std::istringstream lines(stat);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("cpu") || line.starts_with("cpu ")) continue;
    std::istringstream fields(line.substr(3));
    int core = 0;
    fields >> core;
    // user, nice, system, idle, iowait, irq, softirq, steal
    for (const bool busy : {true, true, true, false, false, true, true, true}) {
      double count = 0;
      if (fields >> count && busy && CPU_ISSET(core, &cores)) ticks += count;
    }
  }
  return ticks / static_cast<double>(sysconf(_SC_CLK_TCK));
}

double harmless_load(int needed) {
  const cpu_set_t cores = own_cores();
  return std::max(0, CPU_COUNT(&cores) - needed) + kIdleShareOfEach * needed;
}

}  // namespace wd
