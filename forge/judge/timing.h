#pragma once

#include <vector>

#include "forge/judge/candidate.h"

namespace wd::forge {

struct Latency {
  double seconds = 0;
  double spread = 0;
  double wall_seconds = 0;  // of the fastest call
  std::string timer;        // as in a trace
};

// `calls` are the candidate's own. On a GPU, `replays` are those of its recorded launches, if it can be replayed.
Latency latency_of(const std::vector<Call>& calls, const std::vector<Call>& replays, Device device);

}  // namespace wd::forge
