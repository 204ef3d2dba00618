// What a run keeps on disk: its ledger, and its report among the user's files.
#include "forge/campaign/report/report.h"
#include "forge/campaign/report/terminal.h"
#include "forge/campaign/support.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

class StorageTest : public CampaignTest {
 protected:
  fs::path report_with(const std::string& name, double latency_ms) {
    write_file(problems_ / "double/solutions" / name, kernel_taking(latency_ms));
    run_with(R"({"workers": []})");
    return report();
  }

  fs::path report() {
    forge::Run run(out_);
    return write_report(run);
  }
};

TEST_F(StorageTest, AReportReplacesOnlyWhatItWrote) {
  report_with("first.cpp", 5);
  write_file(out_ / "best/double/notes.txt", "mine");
  report_with("second.cpp", 4);
  EXPECT_FALSE(fs::exists(out_ / "best/double/src/first.cpp"));
  EXPECT_EQ(read_file(out_ / "best/double/notes.txt"), "mine");

  write_file(out_ / "best/double/src/second.cpp", "edited");
  const std::string page = read_file(out_ / "report.html");
  EXPECT_THAT(error_of([&] { report(); }), HasSubstr("second.cpp: the report would overwrite it"));
  EXPECT_EQ(read_file(out_ / "report.html"), page);
  report_with("third.cpp", 3);
  EXPECT_EQ(read_file(out_ / "best/double/src/second.cpp"), "edited");
}

TEST_F(StorageTest, ADamagedLedgerIsAnErrorAndTouchesNothing) {
  const std::string page = read_file(report_with("first.cpp", 5));
  const std::string whole = read_file(out_ / "ledger.sqlite");
  for (const std::size_t size :
       {std::size_t{0}, std::size_t{50}, std::size_t{4096}, whole.size() / 2, whole.size() - 4096}) {
    write_file(out_ / "ledger.sqlite", whole.substr(0, size));
    EXPECT_THAT(error_of([&] { report(); }), HasSubstr("ledger.sqlite: ")) << size;
    EXPECT_THAT(error_of([&] { run_with("{}"); }), HasSubstr("ledger.sqlite: ")) << size;
    EXPECT_EQ(fs::file_size(out_ / "ledger.sqlite"), size);
    EXPECT_EQ(read_file(out_ / "report.html"), page);
    EXPECT_TRUE(fs::exists(out_ / "best/double/src/first.cpp"));
  }
}

TEST_F(StorageTest, ANewRunRefusesAFolderWithTheUsersTables) {
  write_file(out_ / "combined_metrics.csv", "mine");
  EXPECT_THAT(error_of([&] { run_with("{}"); }), HasSubstr("would overwrite its combined_metrics.csv"));
}

TEST_F(StorageTest, TheLedgerNeedsNoSharedMemory) {
  report_with("first.cpp", 5);
  forge::Run run(out_);
  run.ledger().add_seconds(1);
  EXPECT_FALSE(fs::exists(out_ / "ledger.sqlite-shm"));
}

// Written, and printed, by commit 43504cb. Its best is a 36 us kernel that forged a time of 1 us.
class FirstLedger : public StorageTest {
 protected:
  FirstLedger() { write_file(out_ / "ledger.sqlite", stored("ledger.sqlite")); }
  static std::string stored(const std::string& name) {
    return read_file(WD_SOURCE_DIR "/tests/forge/campaign/ledger-1/" + name);
  }
};

TEST_F(FirstLedger, OpensWhole) {
  write_file(out_ / "combined_metrics.csv", stored("combined_metrics.csv") + "an older report's row\n");
  forge::Run run(out_);
  EXPECT_EQ(status_json(run.ledger(), summarise(run.ledger()), false), stored("status.json"));
  EXPECT_EQ(events(), stored("decisions.txt"));
  EXPECT_EQ(run.solution_of(2).sources.at(0).content, "not C++\n");
  EXPECT_TRUE(run.config().teams.empty());
  EXPECT_THAT(read_file(write_report(run)), HasSubstr("ran with no sandbox"));
  EXPECT_EQ(read_file(out_ / "combined_metrics.csv"), stored("combined_metrics.csv"));
  EXPECT_FALSE(fs::exists(out_ / "ledger.sqlite-shm"));
}

TEST_F(FirstLedger, TakesWorkAsItIsAndLosesNothingInItsUpgrade) {
  const auto version = [&] { return Database(out_ / "ledger.sqlite").value<int>("PRAGMA user_version"); };
  Ledger ledger(out_ / "ledger.sqlite");
  ledger.decline(1, "manual", "no ideas");
  ledger.begin_turn({"ada", "manual"});
  EXPECT_EQ(version(), 1);
  ledger.enrol({ledger.run().terms, "", ledger.problems(), {}, {}, true});
  EXPECT_EQ(version(), Ledger::kSchemaVersion);
  ledger.decide({1, 2.0, "Unroll.", Decision::Action::kNone, "a test"});
  EXPECT_EQ(ledger.directive(1).direction, "Unroll.");
  EXPECT_THAT(events(), ::testing::StartsWith(stored("decisions.txt")));
  EXPECT_EQ(forge::Run(out_).solution_of(2).sources.at(0).content, "not C++\n");
  EXPECT_EQ(ledger.attempts_of(1).size(), 3);
}

TEST_F(FirstLedger, HasItsScoreUnderTheBoundMeasuredAgain) {
  Ledger ledger(out_ / "ledger.sqlite");
  const Enrolment same = {ledger.run().terms, "", ledger.problems(), {}, {}};
  const auto measure = [&](Id id, double latency_ms) {
    ASSERT_EQ(ledger.attempt(id).stage, stage::kQueued);
    ledger.record_verdict(ledger.attempt(id),
                          verdict_of(same.problems[0].workloads, {latency_ms, 0.1, 1e-3, ledger.run().hardware}));
  };
  ASSERT_EQ(ledger.track(1).best, 3);
  ledger.enrol(same);
  EXPECT_EQ(ledger.track(1).state, track_state::kOpen);
  measure(3, 0.05);
  measure(1, 0.04);
  EXPECT_EQ(ledger.track(1).best, 1);
  EXPECT_EQ(ledger.run().spent.attempts, 3);
  ledger.enrol(same);
  EXPECT_EQ(ledger.track(1).best, 1);
}

}  // namespace
}  // namespace wd::forge
