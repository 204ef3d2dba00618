#pragma once

#include <span>

#include "forge/judge/candidate.h"

namespace wd::forge {

struct Entrant {
  const Solution& solution;
  Candidate& process;
  Candidate* replayer = nullptr;  // for a candidate on a GPU
  Candidate* profiler = nullptr;  // likewise, if counters are wanted
};

struct Entry {
  Entrant entrant;
  Trace& trace;
};

// Checks and times candidates on one workload, and gives each trace its status. `baseline` is the problem's own, or
// null. `alone` is handed the timed calls. A fault that is no one candidate's throws a Refusal.
void run_trial(const Problem& problem, const Workload& workload, Reference& reference, std::span<const Entry> entries,
               const Entrant* baseline, const JudgeOptions& options, const Exclusively& alone);

void refuse(Trace& trace, const Refusal& refusal);

// Whether torch.compile of the reference is timed.
bool compiles_baseline(const Problem& problem, const JudgeOptions& options);

}  // namespace wd::forge
