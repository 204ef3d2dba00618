#include "forge/campaign/simulation.h"

#include <cmath>
#include <random>

#include "forge/campaign/report/summary.h"
#include "forge/campaign/threads.h"

namespace wd::forge {
namespace {

constexpr std::size_t kSourceBytes = 4096;

// A problem whose bound is 1 ms. How far it can be improved, and how readily, is hidden from the planner.
class Landscape {
 public:
  explicit Landscape(std::uint64_t seed)
      : random_(seed),
        baseline_ms_(std::exp(between(0.15, 3))),
        floor_ms_(std::pow(baseline_ms_, between(0, 0.9))),
        knack_(between(0.1, 0.7)),
        best_ms_(baseline_ms_) {}

  // A fifth of the attempts fail, and most of the others are no better.
  double attempt() {
    if (between(0, 1) < 0.2) return 0;
    if (between(0, 1) > knack_) return best_ms_ * between(1, 1.5);
    best_ms_ *= std::pow(floor_ms_ / best_ms_, between(0, 0.3));
    return best_ms_;
  }

  Verdict measure(double latency_ms) {
    return verdict_of({"only"}, {latency_ms * between(0.995, 1.005), baseline_ms_});
  }

 private:
  double between(double low, double high) {
    return low + (high - low) * static_cast<double>(random_() >> 11U) * 0x1p-53;
  }

  std::mt19937_64 random_;
  double baseline_ms_;
  double floor_ms_;
  double knack_;
  double best_ms_;
};

void finish_turn(Ledger& ledger, const WorkerRecord& turn, Landscape& landscape) {
  Attempt draft;
  draft.track = turn.track;
  draft.worker = turn.name;
  draft.team = turn.team;
  draft.digest = std::to_string(turn.decision);
  const Id id = ledger.submit(draft, std::string(kSourceBytes, 'x')).attempt;
  if (id == 0) return;
  const double latency_ms = landscape.attempt();
  for (Attempt job = ledger.attempt(id); !job.settled(); job = ledger.attempt(id)) {
    ledger.record_verdict(job, landscape.measure(latency_ms));
  }
}

Id next_open_track(Ledger& ledger, Id previous, int tracks) {
  for (int step = 0; step < tracks; ++step) {
    const Id track = (previous + step) % tracks + 1;
    if (ledger.track(track).state == track_state::kOpen) return track;
  }
  return 0;
}

}  // namespace

Verdict verdict_of(const std::vector<std::string>& workloads, const PretendedTiming& timing) {
  Verdict verdict;
  for (const std::string& uuid : workloads) {
    Trace& trace = verdict.traces.emplace_back();
    trace.workload_uuid = uuid;
    trace.workload_json = R"({"uuid": ")" + uuid + "\"}";
    trace.hardware = timing.hardware;
    trace.status = timing.latency_ms > 0 ? Status::kPassed : Status::kIncorrectNumerical;
    if (timing.latency_ms <= 0) {
      trace.log = "the output is wrong";
      continue;
    }
    Performance& figures = trace.performance.emplace();
    figures.latency_ms = timing.latency_ms;
    figures.reference_latency_ms = figures.baseline_latency_ms = timing.baseline_ms;
    figures.sol_latency_ms = timing.bound_ms;
    figures.baseline = "eager";
    figures.sol_score = sol_score(timing.latency_ms, timing.baseline_ms, timing.bound_ms);
    figures.speedup = timing.baseline_ms / timing.latency_ms;
  }
  return verdict;
}

double simulate(Ledger& ledger, const Simulation& simulation) {
  Enrolment enrolment;
  enrolment.terms.budget.attempts = simulation.attempts;
  enrolment.terms.policy.patience = simulation.patience;
  enrolment.teams = {"simulated"};
  std::vector<Landscape> landscapes;
  for (int i = 0; i < simulation.problems; ++i) {
    enrolment.problems.push_back({0, std::to_string(i), "digest", "", "", {"only"}, ""});
    landscapes.emplace_back(simulation.seed * 1'000'000 + i);
  }
  ledger.enrol(enrolment);
  std::vector<std::optional<WorkerRecord>> turns(simulation.workers);
  Id previous = 0;
  for (int step = 0, idle = 0; idle < simulation.workers; ++step) {
    std::optional<WorkerRecord>& turn = turns[step % simulation.workers];
    if (turn) finish_turn(ledger, *turn, landscapes[turn->track - 1]);
    if (simulation.round_robin) previous = next_open_track(ledger, previous, simulation.problems);
    const Clock::time_point start = Clock::now();
    turn = ledger.begin_turn({std::to_string(step % simulation.workers), "simulated", 1, previous});
    if (turn && simulation.on_decision) simulation.on_decision(step, seconds_since(start));
    idle = turn ? 0 : idle + 1;
  }
  return summarise(ledger).totals.speedup;
}

}  // namespace wd::forge
