#include "forge/campaign/report/summary.h"

#include <algorithm>
#include <map>
#include <set>

#include "forge/system/sandbox.h"
#include "forge/system/text.h"
#include "measure/statistics.h"

namespace wd::forge {
namespace {

Totals totals_of(const std::vector<ProblemResult>& results) {
  Totals totals;
  if (results.empty()) return totals;
  std::vector<double> speedups;
  std::vector<double> scores;
  for (const ProblemResult& result : results) {
    speedups.push_back(result.solved() ? result.best.speedup : 1);
    scores.push_back(result.best.sol_score);
  }
  totals.problems = static_cast<int>(results.size());
  totals.solved = static_cast<int>(std::ranges::count_if(results, &ProblemResult::solved));
  totals.speedup = measure::geometric_mean(speedups);
  totals.faster = static_cast<int>(std::ranges::count_if(speedups, is_faster));
  totals.median_sol = measure::median(scores);
  return totals;
}

}  // namespace

std::string describe_baseline(const Performance& performance) {
  if (performance.baseline == "eager") return "eager PyTorch";
  return performance.baseline == "compiled" ? "torch.compile" : "the problem's " + performance.baseline;
}

std::string baselines_of(Ledger& ledger, Id attempt) {
  std::set<std::string> names;
  const Verdict verdict = ledger.last_verdict(attempt).value();
  for (const Trace& trace : verdict.traces) names.insert(describe_baseline(trace.performance.value()));
  return join({names.begin(), names.end()}, " or ");
}

Summary summarise(Ledger& ledger) {
  Summary summary;
  ledger.snapshot([&] {
    summary.run = ledger.run();
    summary.workers = ledger.workers();
    std::map<Id, std::vector<Track>> tracks;
    for (Track& track : ledger.tracks()) tracks[track.problem].push_back(std::move(track));
    for (const ProblemRecord& problem : ledger.problems()) {
      ProblemResult result{problem, tracks[problem.id], {}};
      for (const Track& track : result.tracks) {
        const bool fastest = track.best != 0 && (!result.solved() || track.latency_ms < result.best.latency_ms);
        if (fastest) result.best = ledger.attempt(track.best);
      }
      summary.results.push_back(std::move(result));
    }
  });
  summary.totals = totals_of(summary.results);
  return summary;
}

std::vector<std::string> cautions_about(Ledger& ledger, const Summary& summary) {
  std::vector<std::string> cautions;
  if (ledger.any_verdict_in(kUnconfined))
    cautions.emplace_back("Candidates ran with no sandbox for files, and could read and write the user's.");
  const auto unguarded = [&](const ProblemResult& result) {
    return result.solved() && !ledger.last_verdict(result.best.id).value().traces.front().performance.value().quiet;
  };
  if (std::ranges::any_of(summary.results, unguarded))
    cautions.emplace_back("Some times were taken with no check for other load.");
  return cautions;
}

}  // namespace wd::forge
