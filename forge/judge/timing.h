#pragma once

#include <vector>

#include "forge/judge/candidate.h"

namespace wd::forge {

struct Latency {
  double seconds = 0;
  double spread = 0;
  double wall_seconds = 0;  // of the fastest call
  bool doubted = false;     // the runner's times fell short of the judge's own clock, which is used instead
};

// The runner's timer shares a process with the candidate, so it counts only as far as the judge's clock bears it out.
// `copied_bytes` are those of the outputs that the runner copies after each call.
Latency latency_of(const std::vector<Call>& calls, Device device, double copied_bytes);

}  // namespace wd::forge
