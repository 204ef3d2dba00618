// A seeded stand-in for the workers and the judge, played against the real ledger and planner.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "forge/campaign/ledger/ledger.h"

namespace wd::forge {

struct PretendedTiming {
  double latency_ms = 0;  // 0: it fails
  double baseline_ms = 10;
  double bound_ms = 1;
  std::string hardware = "Card A";
};

Verdict verdict_of(const std::vector<std::string>& workloads, const PretendedTiming& timing);

struct Simulation {
  int problems = 235;
  int workers = 64;
  int attempts = 20'000;
  int patience = Policy{}.patience;
  std::uint64_t seed = 1;
  bool round_robin = false;                                            // over the problems that are still open
  std::function<void(int attempts, double seconds)> on_decision = {};  // what the decision took
};

// Returns the geometric mean speed-up.
double simulate(Ledger& ledger, const Simulation& simulation);

}  // namespace wd::forge
