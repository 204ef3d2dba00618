#include "forge/system/load.h"

#include <thread>

#include "base/cores.h"
#include "base/load.h"
#include "forge/system/channel.h"
#include "forge/system/files.h"

namespace wd::forge {

std::optional<double> busy_cores() {
  constexpr std::chrono::milliseconds kGlance(60);  // several of /proc/stat's steps
  constexpr double kIdleCores = 0.4;
  const Clock::time_point start = Clock::now();
  const double before = busy_core_seconds(read_file("/proc/stat"));
  std::this_thread::sleep_for(kGlance);
  const double busy = (busy_core_seconds(read_file("/proc/stat")) - before) / seconds_since(start);
  // A container with a quota needs only that many of the cores that it sees.
  return busy > harmless_load(usable_cores()) + kIdleCores ? std::optional(busy) : std::nullopt;
}

}  // namespace wd::forge
