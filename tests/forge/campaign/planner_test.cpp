#include "forge/campaign/planner/planner.h"

#include "forge/campaign/support.h"

namespace wd::forge {
namespace {

Standing solved(Id track, double efficiency, Effort effort = {.judged = 5}) {
  return {track, true, efficiency, 0, effort};
}

Id chosen(const std::vector<Standing>& standings) { return choose(standings, {}).value_or(Choice{}).track; }

TEST(Planner, PrefersHeadroomAndRecentGains) {
  EXPECT_EQ(chosen({solved(1, 0.7), solved(2, 0.2)}), 2);
  EXPECT_EQ(chosen({solved(1, 0.5, {.judged = 5, .recent_gain = 0.3}), solved(2, 0.2)}), 1);
  EXPECT_EQ(chosen({solved(1, 0.5), solved(2, 0.2, {.judged = 20, .since_gain = 6})}), 1);
}

TEST(Planner, TriesEveryTrackBeforeFavouringAny) {
  EXPECT_EQ(chosen({solved(1, 0.02, {.judged = 3, .recent_gain = 0.9}), solved(2, 0.8, {.judged = 2})}), 2);
}

TEST(Planner, SpreadsWorkers) {
  Standing crowded = solved(1, 0.2);
  crowded.active = 3;
  EXPECT_EQ(chosen({crowded, solved(2, 0.4)}), 2);
}

TEST(Planner, LeavesWhatIsNearItsBoundStalledOrWaiting) {
  EXPECT_EQ(chosen({solved(1, 0.9), solved(2, 0.1, {.judged = 20, .since_gain = 12}),
                    solved(3, 0.1, {.judged = 5, .pending = 8})}),
            0);
}

TEST(Planner, GetsMoreFromABudgetThanRoundRobin) {
  for (std::uint64_t seed = 1; seed <= 4; ++seed) {
    Simulation simulation{.problems = 30, .workers = 4, .attempts = 360, .seed = seed};
    Ledger planned(":memory:");
    const double with_planner = simulate(planned, simulation);
    simulation.round_robin = true;
    Ledger rotated(":memory:");
    EXPECT_GT(with_planner, simulate(rotated, simulation)) << "seed " << seed;
    EXPECT_EQ(planned.run().spent.attempts, 360);
    EXPECT_EQ(rotated.run().spent.attempts, 360);
  }
}

TEST(Planner, EndsWithoutABudgetAndGivesEveryDecisionAReason) {
  Ledger ledger(":memory:");
  simulate(ledger, {.problems = 5, .workers = 3, .attempts = 0});
  for (const Track& track : ledger.tracks()) EXPECT_EQ(track.state, track_state::kAccepted);
  int assignments = 0;
  for (const Event& event : ledger.events_after(0)) {
    EXPECT_FALSE(event.reason.empty());
    assignments += static_cast<int>(event.kind == event_kind::kAssign);
  }
  EXPECT_EQ(assignments, ledger.run().spent.attempts);
}

}  // namespace
}  // namespace wd::forge
