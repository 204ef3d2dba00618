#include "forge/judge/timing.h"

#include <algorithm>
#include <limits>

#include "measure/statistics.h"

namespace wd::forge {

Latency latency_of(const std::vector<Call>& calls, Device device, double copied_bytes) {
  // Thawing, two messages and the copy; on a GPU also a context switch, the flushes and the 1 ms lead.
  // Those come to 2.1 ms on an H100, and to about 3 ms for returned outputs.
  const double overhead_seconds = device == Device::kCpu ? 0.5e-3 + copied_bytes / 2e9 : 5e-3 + copied_bytes / 100e9;
  std::vector<double> seconds;
  double fastest_wall = std::numeric_limits<double>::infinity();
  for (const Call& call : calls) {
    seconds.push_back(call.seconds);
    // The fastest, since a busy host delays most calls but seldom all.
    fastest_wall = std::min(fastest_wall, call.wall_seconds);
  }
  const double median = measure::median(seconds);
  const bool doubted = fastest_wall > median + overhead_seconds;
  return {doubted ? fastest_wall : median, measure::relative_spread(seconds), fastest_wall, doubted};
}

}  // namespace wd::forge
