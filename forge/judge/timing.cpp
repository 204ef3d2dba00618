#include "forge/judge/timing.h"

#include <algorithm>

#include "measure/statistics.h"

namespace wd::forge {
namespace {

// Waking, a context switch and CUPTI's flush fit well within this. A replay leaves out the host's work, up to here.
constexpr double kFreeHostSeconds = 5e-3;

Latency median_of(const std::vector<Call>& calls, double wall_seconds) {
  std::vector<double> seconds;
  for (const Call& call : calls) seconds.push_back(call.seconds);
  return {measure::median(seconds), measure::relative_spread(seconds), wall_seconds,
          calls.back().device_timed ? "cupti" : "host"};
}

}  // namespace

Latency latency_of(const std::vector<Call>& calls, const std::vector<Call>& replays, Device device) {
  // The fastest, since a busy host delays most calls but seldom all.
  const double wall = std::ranges::min(calls, {}, &Call::wall_seconds).wall_seconds;
  if (device == Device::kCpu) return median_of(calls, wall);
  if (replays.empty()) return {wall, 0, wall, "wall"};
  const Latency replayed = median_of(replays, wall);
  const double on_host = std::ranges::min(calls, {}, &Call::seconds).seconds;
  return on_host > replayed.seconds + kFreeHostSeconds ? Latency{on_host, 0, wall, "wall"} : replayed;
}

}  // namespace wd::forge
