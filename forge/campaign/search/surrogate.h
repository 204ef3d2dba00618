// Bayesian optimisation over a kernel's knobs: a Gaussian process models the logarithm of the time, and the next
// point is the one with the largest expected improvement.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "forge/campaign/search/tunable.h"

namespace wd::forge {

struct Trial {
  Point point;
  double latency_ms = 0;  // 0 if it failed or is pending
  bool pending = false;
};

// An allowed point that no trial has, starting with the kernel as it is written. Nothing if none is left.
std::optional<Point> propose(const Tunable& kernel, const std::vector<Trial>& trials, std::uint64_t seed);

}  // namespace wd::forge
