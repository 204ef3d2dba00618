// A run's results, one for each problem, and their totals.
#pragma once

#include <string>
#include <vector>

#include "forge/campaign/ledger/ledger.h"

namespace wd::forge {

struct ProblemResult {
  ProblemRecord problem;
  std::vector<Track> tracks;
  Attempt best;  // the fastest in any language; its id is 0 if the problem is unsolved

  [[nodiscard]] bool solved() const { return best.id != 0; }
  [[nodiscard]] std::string artifact() const { return fs::path(problem.name).filename(); }
};

// The one rule for "faster than the baseline". A smaller lead is noise.
inline bool is_faster(double speedup) { return speedup >= 1.01; }

// Over every problem. An unsolved one keeps its baseline: it counts as 1x, as not faster, and as SOL 0.
struct Totals {
  int problems = 0;
  int solved = 0;
  double speedup = 1;  // the geometric mean
  int faster = 0;      // than their baselines
  double median_sol = 0;
};

struct Summary {
  RunRecord run;
  std::vector<ProblemResult> results;
  std::vector<WorkerRecord> workers;
  Totals totals;
};

// What a passed attempt was timed against, in words. Its workloads may differ in that.
std::string baselines_of(Ledger& ledger, Id attempt);
std::string describe_baseline(const Performance& performance);

Summary summarise(Ledger& ledger);

// The safeguards that were off when the run's kernels were judged.
std::vector<std::string> cautions_about(Ledger& ledger, const Summary& summary);

}  // namespace wd::forge
