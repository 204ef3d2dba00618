#include "forge/campaign/planner/planner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace wd::forge {
namespace {

constexpr double kLeastEfficiency = 0.01;  // also stands in for an unknown bound, and for an unsolved track
constexpr double kHopedGain = 0.15;        // expected of an attempt before any evidence
constexpr double kNewestWeight = 0.15;     // in the moving average

// In logarithms, where gains on different problems add up to the gain in the geometric mean.
double headroom(double efficiency) { return -std::log(std::clamp(efficiency, kLeastEfficiency, 0.99)); }

double expected_gain(const Standing& standing) {
  const Effort& effort = standing.effort;
  // Hope fades with every attempt, since the easy gains come first.
  const double rate = effort.recent_gain + kHopedGain / (1 + effort.judged);
  // Attempts made side by side cannot learn from each other.
  return standing.priority * standing.share * headroom(standing.efficiency) * rate /
         (1 + std::max(standing.active, effort.pending));
}

int attempts_owed(const Standing& standing, const Policy& policy) {
  const int begun = standing.effort.judged + std::max(standing.active, standing.effort.pending);
  return std::max(0, policy.min_attempts - begun);
}

bool is_open(const Standing& standing, const Policy& policy) {
  const Effort& effort = standing.effort;
  if (standing.accepted || (is_near_bound(standing.efficiency, policy) && !standing.reopened)) return false;
  return effort.pending < policy.max_pending && effort.since_gain + effort.pending < policy.patience;
}

std::string explain(const Standing& standing, const Policy& policy, int open) {
  const Effort& effort = standing.effort;
  if (attempts_owed(standing, policy) > 0) {
    return fmt::format("{} of its first {} attempts are judged", effort.judged, policy.min_attempts);
  }
  std::string room =
      standing.solved ? fmt::format("at {:.0f}% of its bound", 100 * standing.efficiency) : std::string("unsolved");
  if (standing.share < 1) room += fmt::format(", {:.1f}% of its model's time", 100 * standing.share);
  if (standing.priority != 1) room += fmt::format(", priority {:g} from the planner", standing.priority);
  return fmt::format("largest expected gain of {} open ({:.1f}%): {}, recent gain {:.1f}%, {} attempts judged", open,
                     100 * expected_gain(standing), room, 100 * effort.recent_gain, effort.judged);
}

}  // namespace

std::optional<Choice> choose(std::span<const Standing> standings, const Policy& policy) {
  const Standing* chosen = nullptr;
  std::pair<int, double> chosen_rank;
  int open = 0;
  for (const Standing& standing : standings) {
    if (!is_open(standing, policy)) continue;
    ++open;
    const std::pair rank(attempts_owed(standing, policy), expected_gain(standing));
    if (chosen == nullptr || rank > chosen_rank) {
      chosen = &standing;
      chosen_rank = rank;
    }
  }
  if (chosen == nullptr) return std::nullopt;
  return Choice{chosen->track, explain(*chosen, policy, open)};
}

bool is_near_bound(double efficiency, const Policy& policy) { return efficiency >= policy.near_bound; }

bool has_stalled(const Effort& effort, const Policy& policy) { return effort.since_gain >= policy.patience; }

bool beats(double latency_ms, double best_ms, const Policy& policy) {
  return best_ms == 0 || latency_ms * (1 + policy.min_gain) < best_ms;
}

Effort after_attempt(Effort effort, double gain) {
  ++effort.judged;
  effort.since_gain = gain > 0 ? 0 : effort.since_gain + 1;
  effort.recent_gain += kNewestWeight * (gain - effort.recent_gain);
  return effort;
}

double gain_of(double latency_ms, double best_ms, double best_efficiency) {
  if (best_ms == 0) return kHopedGain;
  return std::min(1.0, std::log(best_ms / latency_ms) / headroom(best_efficiency));
}

}  // namespace wd::forge
