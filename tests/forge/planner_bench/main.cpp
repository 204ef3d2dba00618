// The planner at the published system's scale, with a simulated judge: the cost of a decision, the memory in use,
// and what it gains over round-robin. Decisions are timed whole, with their reads and their commit to a ledger on disk.
#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>
#include <vector>

#include "forge/campaign/simulation.h"
#include "measure/statistics.h"

namespace wd::forge {
namespace {

double peak_memory_mib() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

void time_decisions() {
  constexpr int kRowEvery = 4000;
  const TempDir folder;
  Ledger ledger(folder.path() / "ledger.sqlite");
  Simulation simulation;
  simulation.patience = simulation.attempts;  // so that nearly every problem stays in the choice to the end
  fmt::print("{} problems, {} workers\nattempts  median ms  99th ms  peak MiB\n", simulation.problems,
             simulation.workers);
  std::vector<double> times;
  simulation.on_decision = [&](int step, double seconds) {
    times.push_back(1000 * seconds);
    if ((step + 1) % kRowEvery != 0) return;
    fmt::print("{:8}  {:9.3f}  {:7.3f}  {:8.1f}\n", step + 1, measure::median(times), measure::quantile(times, 0.99),
               peak_memory_mib());
    times.clear();
  };
  simulate(ledger, simulation);
}

void compare_with_round_robin() {
  constexpr int kSeeds = 3;
  fmt::print("\nattempts  planner  round-robin  (geometric mean speed-up, over {} seeds)\n", kSeeds);
  for (const int attempts : {1500, 3000, 6000}) {
    fmt::print("{:8}", attempts);
    for (const bool round_robin : {false, true}) {
      std::vector<double> speedups;
      for (std::uint64_t seed = 1; seed <= kSeeds; ++seed) {
        Ledger ledger(":memory:");
        speedups.push_back(simulate(ledger, {.attempts = attempts, .seed = seed, .round_robin = round_robin}));
      }
      fmt::print("  {:7.3f}", measure::geometric_mean(speedups));
    }
    fmt::print("\n");
  }
}

}  // namespace
}  // namespace wd::forge

int main() {
  wd::forge::time_decisions();
  wd::forge::compare_with_round_robin();
}
