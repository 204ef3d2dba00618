#include "forge/campaign/ledger/ledger.h"

#include <random>

#include "forge/campaign/support.h"

namespace wd::forge {
namespace {

class LedgerTest : public ::testing::Test {
 protected:
  LedgerTest() {
    enrolment_.problems = {{0, "a", "digest", "", "", {"w"}, ""}};
    enrolment_.teams = {"quick", "slow"};
    enrolment_.terms.policy.patience = 3;
    ledger_.enrol(enrolment_);
  }

  Admission admit(const std::string& digest, const std::string& team = "quick") {
    Attempt draft;
    draft.track = 1;
    draft.worker = draft.team = team;
    draft.digest = digest;
    return ledger_.submit(draft, "{}");
  }

  Id submit(const std::string& team = "quick") { return admit(std::to_string(++submitted_), team).attempt; }

  // Returns the attempt's new stage.
  std::string measure(Id id, double latency_ms, const std::string& hardware = "Card A") {
    ledger_.record_verdict(ledger_.attempt(id), verdict_of({"w"}, {latency_ms, 10, 1, hardware}));
    return ledger_.attempt(id).stage;
  }

  Id make_best(double latency_ms, const std::string& team = "quick") {
    const Id id = submit(team);
    measure(id, latency_ms);
    EXPECT_EQ(measure(id, latency_ms), stage::kBest);
    return id;
  }

  Ledger ledger_{":memory:"};
  Enrolment enrolment_;
  int submitted_ = 0;
};

TEST_F(LedgerTest, AContenderDoesNotHoldUpItsWorker) {
  enrolment_.terms.policy.max_pending = 2;
  ledger_.enrol(enrolment_);
  const Id fast = submit();
  const Id slow = submit();
  EXPECT_FALSE(ledger_.begin_turn({"quick-1", "quick", 1}));
  EXPECT_EQ(measure(fast, 4), stage::kQueued);
  EXPECT_EQ(measure(slow, 5), stage::kContender);
  EXPECT_TRUE(ledger_.begin_turn({"quick-1", "quick", 1}));
}

TEST_F(LedgerTest, ABestCountsOnlyByItsSecondMeasurement) {
  const Id id = submit();
  EXPECT_EQ(measure(id, 4), stage::kQueued);
  EXPECT_EQ(ledger_.track(1).best, 0);
  EXPECT_EQ(measure(id, 5), stage::kBest);
  EXPECT_DOUBLE_EQ(ledger_.track(1).latency_ms, 5);
  EXPECT_EQ(ledger_.run().spent.attempts, 1);
}

TEST_F(LedgerTest, LuckAndTinyGainsDoNotCount) {
  const Id best = make_best(5);
  const Id lucky = submit();
  measure(lucky, 3);
  EXPECT_EQ(measure(lucky, 5.2), stage::kSlower);
  EXPECT_EQ(measure(submit(), 4.99), stage::kSlower);
  const Id flaky = submit();
  measure(flaky, 2);
  EXPECT_EQ(measure(flaky, 0), stage::kFailed);
  EXPECT_EQ(ledger_.track(1).best, best);
}

TEST_F(LedgerTest, AContenderGetsItsChanceWhenAFasterOneDoesNotHold) {
  const Id first = submit();
  const Id second = submit();
  const Id third = submit();
  measure(first, 2);
  EXPECT_EQ(measure(third, 4), stage::kContender);
  EXPECT_EQ(measure(second, 3), stage::kContender);
  measure(first, 0);
  EXPECT_EQ(measure(second, 3), stage::kBest);
  EXPECT_EQ(ledger_.attempt(third).stage, stage::kSlower);
}

TEST_F(LedgerTest, ADisqualifiedBestGivesWayToTheNext) {
  const Id second = make_best(5);
  ledger_.disqualify(make_best(4), "TOO_SLOW", "elsewhere");
  EXPECT_EQ(ledger_.track(1).best, 0);
  EXPECT_EQ(measure(second, 5), stage::kBest);
}

TEST_F(LedgerTest, NothingIsCountedTwice) {
  const Attempt job = ledger_.attempt(admit("same").attempt);
  EXPECT_TRUE(admit("same").repeat);
  EXPECT_TRUE(ledger_.record_verdict(job, verdict_of({"w"}, {4})));
  EXPECT_FALSE(ledger_.record_verdict(job, verdict_of({"w"}, {4})));
  EXPECT_FALSE(ledger_.record_loss(job, "late"));
  EXPECT_EQ(ledger_.track(1).best, 0);
  EXPECT_EQ(ledger_.run().spent.attempts, 1);
}

TEST_F(LedgerTest, TimesFromAnotherCardAreNeverCompared) {
  const Id best = make_best(5);
  const Id id = submit();
  EXPECT_EQ(measure(id, 2, "Card B"), stage::kQueued);
  EXPECT_EQ(ledger_.attempt(id).round, 1);
  EXPECT_EQ(measure(id, 6), stage::kSlower);
  EXPECT_EQ(ledger_.track(1).best, best);
  enrolment_.hardware = "Card B";
  EXPECT_THAT(error_of([&] { ledger_.enrol(enrolment_); }), HasSubstr("times are from Card A"));
}

TEST_F(LedgerTest, ALostAttemptCostsNothingAndBlocksUntilTheNextStart) {
  const Id id = admit("kernel").attempt;
  for (int i = 0; i < Ledger::kMaxTries; ++i) ledger_.record_loss(ledger_.attempt(id), "the node is down");
  EXPECT_EQ(ledger_.run().spent.attempts, 0);
  EXPECT_EQ(ledger_.track(1).reason, "the node is down");
  EXPECT_FALSE(ledger_.begin_turn({"quick", "quick"}));
  ledger_.enrol(enrolment_);
  EXPECT_TRUE(ledger_.begin_turn({"quick", "quick"}));
  EXPECT_FALSE(admit("kernel").repeat);
}

TEST_F(LedgerTest, APassMustCoverEveryWorkload) {
  const Attempt job = ledger_.attempt(submit());
  EXPECT_THAT(error_of([&] { ledger_.record_verdict(job, verdict_of({"w", "x"}, {4})); }), HasSubstr("covers 2 of"));
  EXPECT_FALSE(ledger_.last_verdict(job.id));
}

TEST_F(LedgerTest, AcceptsOnlyWhenEveryTeamHasStalledAndReopensOnAGain) {
  make_best(5);
  for (int i = 0; i < 3; ++i) measure(submit(), 6);
  EXPECT_FALSE(ledger_.begin_turn({"quick", "quick"}));
  EXPECT_EQ(ledger_.track(1).state, track_state::kOpen);
  ledger_.decline(1, "slow", "no ideas");
  EXPECT_EQ(ledger_.track(1).state, track_state::kAccepted);
  EXPECT_EQ(ledger_.track(1).reason, "quick: no gain in 3 attempts; slow: no ideas");
  make_best(3, "manual");
  EXPECT_EQ(ledger_.track(1).state, track_state::kOpen);
  make_best(1.05);
  EXPECT_EQ(ledger_.track(1).reason, "at 95% of its bound");
}

TEST_F(LedgerTest, KeepsToBudgets) {
  ASSERT_TRUE(ledger_.begin_turn({"quick", "quick", 1}));
  submit();
  EXPECT_EQ(admit("second").refusal, "this turn's 1 attempts are spent");
  enrolment_.terms.budget = {.attempts = 2, .seconds = 60, .tokens = 100};
  ledger_.enrol(enrolment_);
  ledger_.add_tokens("slow", 100);
  EXPECT_FALSE(ledger_.begin_turn({"slow", "slow"}));
  EXPECT_NE(submit("slow"), 0) << "a reply that was paid for is still judged";
  EXPECT_EQ(admit("third", "slow").refusal, "the budget of 2 attempts is spent");
}

TEST_F(LedgerTest, AChangedProblemStartsAfreshAndLosesNothing) {
  const Id best = make_best(5);
  enrolment_.problems[0].digest = "edited";
  ledger_.enrol(enrolment_);
  EXPECT_EQ(ledger_.tracks().at(0).best, 0);
  enrolment_.problems[0].digest = "digest";
  ledger_.enrol(enrolment_);
  EXPECT_EQ(ledger_.tracks().at(0).best, best);
}

TEST_F(LedgerTest, VerdictsInAnyOrderLeaveTheFastestAsTheBest) {
  enrolment_.terms.policy.min_gain = 0;
  ledger_.enrol(enrolment_);
  std::mt19937 random(7);
  std::map<Id, double> latencies;
  double fastest = 1e9;
  for (std::vector<Attempt> queue; latencies.size() < 60 || !queue.empty();
       queue = ledger_.attempts_in(stage::kQueued)) {
    if (latencies.size() < 60 && (queue.empty() || random() % 2 == 0)) {
      const double latency = random() % 5 == 0 ? 0 : 2 + static_cast<double>(random() % 1000);
      latencies[submit()] = latency;
      if (latency > 0) fastest = std::min(fastest, latency);
    } else {
      const Id id = queue[random() % queue.size()].id;
      measure(id, latencies[id]);
    }
  }
  EXPECT_DOUBLE_EQ(ledger_.track(1).latency_ms, fastest);
  for (const Attempt& attempt : ledger_.attempts_of(1)) EXPECT_TRUE(attempt.settled());
}

TEST(LedgerFile, RefusesAnotherSchemaAndOtherFiles) {
  const TempDir folder;
  const fs::path file = folder.path() / "ledger.sqlite";
  EXPECT_FALSE(Ledger(file).run().id.empty());
  Database(file).run_script("PRAGMA user_version = 99");
  EXPECT_THAT(error_of([&] { Ledger{file}; }), HasSubstr("schema version 99"));
  write_file(file, std::string(5000, 'x'));
  EXPECT_THAT(error_of([&] { Ledger{file}; }), HasSubstr("ledger.sqlite: file is not a database"));
}

}  // namespace
}  // namespace wd::forge
