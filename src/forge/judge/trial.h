#pragma once

#include "forge/judge/candidate.h"

namespace wd::forge {

struct Entrant {
  const Solution& solution;
  Candidate& process;
};

// Checks and times a candidate on one workload, and fills in a passing trace or throws a Refusal. `baseline` is the
// problem's own, or null.
void run_trial(const Problem& problem, const Workload& workload, Reference& reference, const Entrant& candidate,
               const Entrant* baseline, const JudgeOptions& options, Trace& trace);

}  // namespace wd::forge
