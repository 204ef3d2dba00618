#include "forge/system/load.h"

#include <sched.h>

#include <sstream>
#include <thread>

#include "base/cores.h"
#include "forge/system/channel.h"
#include "forge/system/files.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::chrono::milliseconds kGlance(60);  // /proc/stat counts in steps of 10 ms
constexpr double kIdleCores = 0.4;
constexpr double kIdleShareOfEach = 0.005;

double busy_seconds(const cpu_set_t& cores) {
  double ticks = 0;
  for (const std::string& line : split(read_file("/proc/stat"), '\n')) {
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

}  // namespace

std::optional<double> busy_cores() {
  cpu_set_t cores = {};
  sched_getaffinity(0, sizeof cores, &cores);
  const Clock::time_point start = Clock::now();
  const double before = busy_seconds(cores);
  std::this_thread::sleep_for(kGlance);
  const double busy = (busy_seconds(cores) - before) / seconds_since(start);
  // A container with a quota needs only that many of the cores that it sees.
  const int spare = CPU_COUNT(&cores) - usable_cores();
  return busy > spare + kIdleCores + kIdleShareOfEach * usable_cores() ? std::optional(busy) : std::nullopt;
}

}  // namespace wd::forge
