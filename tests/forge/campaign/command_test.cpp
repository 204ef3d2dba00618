// The program itself, with the real judge on the CPU.
#include <csignal>
#include <map>
#include <set>

#include "forge/campaign/report/summary.h"
#include "forge/campaign/support.h"
#include "forge/system/installation.h"
#include "forge/system/sandbox.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

class CommandTest : public CampaignTest {
 protected:
  static ProcessSpec spec_for(std::vector<std::string> arguments) {
    ProcessSpec spec;
    spec.argv = std::move(arguments);
    spec.argv.insert(spec.argv.begin(), WD_WARPFORGE);
    spec.timeout_seconds = 600;
    spec.merge_output = true;
    return spec;
  }

  static std::string call(int status, std::vector<std::string> arguments) {
    const ProcessResult result = run_process(spec_for(std::move(arguments)));
    EXPECT_TRUE(result.ending == Ending::kExited && result.code == status) << result.describe() << "\n" << result.out;
    return result.out;
  }

  std::string write(const std::string& name, const std::string& text) {
    write_file(scratch_.path() / name, text);
    return scratch_.path() / name;
  }

  void await(const std::function<bool(Ledger&)>& done) {
    const Clock::time_point start = Clock::now();
    while (!fs::exists(out_ / "PROTOCOL.md") || !done(forge::Run(out_).ledger())) {
      ASSERT_LT(seconds_since(start), 120) << "the run makes no progress";
      sleep_for(0.05, {});
    }
  }

  std::map<Id, std::string> results() {
    std::map<Id, std::string> results;
    for (const Event& event : forge::Run(out_).ledger().events_after(0)) {
      if (event.kind == event_kind::kResult) results[event.id] = event.reason;
    }
    return results;
  }
};

TEST_F(CommandTest, TheExampleSurvivesAKillAndCtrlC) {
  constexpr std::string_view kExample = WD_SOURCE_DIR "/problems/cpu";
  const std::vector<std::string> command = {
      "run",        std::string(kExample),
      "--out",      out_,
      "--attempts", "5",
      "--config",   write("config.json", R"({"executor": {"device": "cpu", "timing_seconds": 0}})")};
  Process killed(spec_for(command));
  await([](Ledger& ledger) { return ledger.run().spent.attempts >= 2; });
  EXPECT_THAT(call(0, {"status", out_}), HasSubstr("\nRunning."));
  killed.kill();
  const std::map<Id, std::string> before = results();
  EXPECT_FALSE(before.empty());

  ProcessSpec with_pid = spec_for(command);
  with_pid.argv.insert(with_pid.argv.begin(), {"sh", "-c", R"(echo $$ > "$0"; exec "$@")", scratch_.path() / "pid"});
  Process interrupted(with_pid);
  await([](Ledger& ledger) { return ledger.run().spent.attempts >= 4; });
  ::kill(std::stoi(read_file(scratch_.path() / "pid")), SIGINT);
  EXPECT_EQ(interrupted.wait().code, 130);
  EXPECT_THAT(interrupted.wait().out, HasSubstr("stop: interrupted"));

  EXPECT_THAT(call(0, command), HasSubstr("4 of 4 solved"));
  const std::map<Id, std::string> after = results();
  // This host may be busy, which can put a score under its bound. A resumed run then judges that problem again.
  forge::Run run(out_);
  std::map<Id, size_t> judged;
  std::set<Id> doubted;
  for (const Event& event : run.ledger().events_after(0)) {
    if (event.kind == event_kind::kResult) ++judged[event.track];
    if (event.kind == event_kind::kDoubt) doubted.insert(event.track);
  }
  size_t total = 0;
  for (const auto& [track, count] : judged) {
    const size_t made = run.ledger().attempts_of(track).size();
    EXPECT_TRUE(doubted.contains(track) ? count > made : count == made) << count << " results of " << made;
    total += made;
  }
  ASSERT_EQ(total, 5);
  for (const auto& [id, result] : before) EXPECT_EQ(after.at(id), result);
  EXPECT_THAT(call(0, {"status", out_, "--json"}), HasSubstr(R"("attempts":5,"pending":0,)"));
  EXPECT_EQ(split(trim(read_file(out_ / "combined_metrics.csv")), '\n').size(), 9);
}

TEST_F(CommandTest, AnAgentSubmitsToALiveRunWithinItsAllowance) {
  write("wrong.cpp", replace_all(kDoubler, "2 *", "3 *"));
  write("right.cpp", kDoubler);
  write("third.cpp", std::string(kDoubler) + "\n");
  write("agent.sh", R"(for name in wrong right third; do
      warpforge submit "$WARPFORGE_RUN" "$1/../$name.cpp" --note "$name"; echo "$name: $?"; done > "$1/../said.txt"
      cp "$1/../said.txt" "$1/../said-$(ls "$1/.." | grep -c said-).txt")");
  call(0, {"run", problems_, "--out", out_, "--config", write("config.json", R"({"executor": {"device": "cpu"},
      "planner": {"near_bound": 0.01, "patience": 1}, "workers": [{"kind": "agent", "attempts_per_turn": 2,
      "command": ["sh", "{run_dir}/../agent.sh", "{run_dir}"]}]})")});
  const std::string said = read_file(scratch_.path() / "said-0.txt");
  for (const char* part : {"INCORRECT_NUMERICAL", "wrong: 1", "new best", "the bound is memory time", "right: 0",
                           "turn's 2 attempts are spent", "third: 3"}) {
    EXPECT_THAT(said, HasSubstr(part));
  }
  EXPECT_EQ(attempts().at(1).worker, "agent-1");
}

TEST_F(CommandTest, SearchTunesAKernelThatAwaitsItsFirstTrip) {
  ProblemText beyond_the_templates;
  beyond_the_templates.reference = "def run(x):\n    return x.cumsum(-1)\n";
  write_file(write_problem(problems_ / "double", beyond_the_templates) / "solutions/given.cpp",
             std::string("constexpr int kTile = 1;  // tune: 1 2 3\n") + kDoubler);
  call(0, {"run", problems_, "--out", out_, "--config",
           write("config.json", R"({"executor": {"kind": "offline", "device": "cpu"}})")});
  std::vector<std::string> points;
  for (const Attempt& attempt : attempts()) points.push_back(attempt.point);
  EXPECT_THAT(points, ::testing::UnorderedElementsAre("kTile=1", "kTile=2", "kTile=3"));
}

TEST_F(CommandTest, ABatchGoesToAnOfflineHostAndBack) {
  const std::string batch = scratch_.path() / "batch";
  call(0, {"run", problems_, "--out", out_, "--config",
           write("config.json",
                 R"({"workers": [{"kind": "manual"}], "executor": {"kind": "offline", "device": "cpu"}})")});
  EXPECT_THAT(call(2, {"submit", out_, write("right.cpp", kDoubler)}), HasSubstr("call `warpforge next` first"));
  write_file(problems_ / "double/held_out.jsonl", "");
  EXPECT_THAT(call(0, {"next", out_}), HasSubstr("Problem: double"));
  EXPECT_TRUE(fs::exists(out_ / "work/guest/double/problem/workload.jsonl"));
  EXPECT_FALSE(fs::exists(out_ / "work/guest/double/problem/held_out.jsonl"));
  EXPECT_THAT(call(1, {"submit", out_, write("broken.cpp", "not C++")}), HasSubstr("COMPILE_ERROR"));
  EXPECT_THAT(call(0, {"submit", out_, write("right.cpp", kDoubler)}), HasSubstr("Attempt 2 on double: pending"));
  EXPECT_THAT(call(0, {"batch-export", out_, batch, "--twice"}), HasSubstr("Exported 1 attempts"));
  EXPECT_THAT(call(2, {"batch-import", out_, batch}), HasSubstr("no verdicts folder"));
  call(0, {"batch-judge", batch});
  EXPECT_THAT(call(0, {"batch-import", out_, batch}), HasSubstr("Recorded 2 verdicts"));
  EXPECT_THAT(call(0, {"batch-import", out_, batch}), HasSubstr("Recorded 0 verdicts"));
  EXPECT_THAT(call(0, {"next", out_, "--problem", "double"}), HasSubstr("new best"));
  EXPECT_THAT(call(0, {"next", out_, "--problem", "double"}), Not(HasSubstr("Attempt")));
  EXPECT_EQ(read_file(out_ / "work/guest/double/best/2/src/right.cpp"), kDoubler);
  EXPECT_THAT(call(0, {"report", out_}), HasSubstr("1 of 1 solved"));
  EXPECT_THAT(call(0, {"status", out_, "--attempt", "1"}), HasSubstr("not C++"));
}

TEST_F(CommandTest, AWorkerBuildsOnAnUnconfirmedLeaderAndWithdrawsWhatItHasReplaced) {
  const std::string batch = scratch_.path() / "batch";
  call(0, {"run", problems_, "--out", out_, "--attempts", "2", "--config",
           write("config.json",
                 R"({"workers": [{"kind": "manual"}], "executor": {"kind": "offline", "device": "cpu"}})")});
  call(0, {"next", out_});
  call(0, {"submit", out_, write("early.cpp", kDoubler)});
  EXPECT_THAT(call(2, {"withdraw", out_, "1", "--worker", "ada"}), HasSubstr("attempt 1 is guest's"));
  EXPECT_THAT(call(2, {"withdraw", out_, "7"}), HasSubstr("no attempt 7"));
  EXPECT_THAT(call(0, {"withdraw", out_, "1"}), HasSubstr("not judged: withdrawn"));
  EXPECT_THAT(call(0, {"status", out_, "--json"}),
              ::testing::AllOf(HasSubstr(R"("attempts":0,"pending":0,)"), HasSubstr(R"("state":"open")")));

  call(0, {"submit", out_, write("later.cpp", kDoubler)});
  EXPECT_THAT(call(0, {"batch-export", out_, batch}), HasSubstr("Exported 1 attempts"));
  call(0, {"batch-judge", batch, "--calls", "3"});
  call(0, {"batch-import", out_, batch});
  EXPECT_THAT(call(2, {"withdraw", out_, "2"}), HasSubstr("does not wait for its first verdict"));
  call(0, {"next", out_, "--problem", "double"});
  EXPECT_THAT(read_file(out_ / "work/guest/double/TASK.md"), HasSubstr("## Best so far\n\nAttempt 2 on double"));
  EXPECT_EQ(read_file(out_ / "work/guest/double/best/2/src/later.cpp"), kDoubler);
}

TEST_F(CommandTest, VerifyFailsAKernelThatFitsOnlyItsOwnSizes) {
  const std::string other_size = R"({"uuid": "unseen", "axes": {"M": 7, "N": 333, "K": 1}, "inputs": {}})";
  const std::string one_size = replace_all(kDoubler, "2 * x[i]", "i < 5 * 333 ? 2 * x[i] : 0");
  for (const auto& [name, kernel] : {std::pair{"general", std::string(kDoubler)}, {"narrow", one_size}}) {
    ProblemText text;
    text.reference += fmt::format("# {}\n", name);
    const fs::path folder = write_problem(problems_ / name, text);
    write_file(folder / "solutions/kernel.cpp", kernel);
    write_file(folder / "held_out.jsonl", other_size);
  }
  call(0, {"verify", problems_, "--out", out_, "--arch", "cpu", "--pack"});
  EXPECT_FALSE(fs::exists(out_ / "report.html"));
  const std::string said =
      call(1, {"verify", problems_, "--out", out_, "--arch", "cpu", "--calls", "3", "--lanes", "2"});
  EXPECT_THAT(said, HasSubstr("narrow: solutions/kernel.cpp, on held-out sizes: Workload unseen"));
  EXPECT_THAT(said, HasSubstr("narrow: no shipped kernel is verified"));
  const std::vector<std::string> rows = split(read_file(out_ / "shipped_kernels.csv"), '\n');
  // Other tests share the cores, so its time may be anything.
  EXPECT_THAT(rows.at(1), ::testing::MatchesRegex("general,solutions/kernel.cpp,cpp,PASSED,.*,(PASSED|TOO_SLOW),.*"));
  EXPECT_EQ(said.find("general: ") != std::string::npos, rows.at(1).find("TOO_SLOW") != std::string::npos) << said;
  EXPECT_THAT(rows.at(2), ::testing::MatchesRegex("narrow,.*,PASSED,.*,INCORRECT_NUMERICAL,,"));
  EXPECT_THAT(read_file(out_ / "combined_metrics.csv"), ::testing::AllOf(HasSubstr(",w0,"), Not(HasSubstr("unseen"))));
  EXPECT_THAT(call(2, {"verify", problems_, "--out", out_, "--arch", "sm_90a"}), HasSubstr("holds another run"));
}

TEST_F(CommandTest, StatusReadsARunThatCannotBeWritten) {
  run_with(R"({"workers": []})");
  const fs::path older = scratch_.path() / "older";
  write_file(older / "ledger.sqlite", read_file(WD_SOURCE_DIR "/tests/forge/campaign/ledger-1/ledger.sqlite"));
  for (const fs::path& folder : {out_, older}) {
    const TempDir scratch;
    const ProcessResult result = run_process(sandboxed(
        {WD_WARPFORGE, "status", folder}, {scratch.path(), {WD_WARPFORGE, folder, fetched_places("").back()}}));
    EXPECT_THAT(result.out, HasSubstr("Not running."));
  }
}

TEST_F(CommandTest, NextQuotesItsCommand) {
  out_ = scratch_.path() / "my run";
  run_with(R"({"workers": []})");
  EXPECT_THAT(call(0, {"next", out_}), HasSubstr("warpforge submit '" + out_.string() + "' FILE"));
}

// The compiler is a stand-in that finds its disk full.
TEST_F(CommandTest, AFullDiskCostsACandidateNothing) {
  write_file(problems_ / "double/solutions/mine.cpp", kDoubler);
  fs::permissions(write("tools/bin/c++", "#!/bin/sh\necho 'Disk quota exceeded'; exit 1\n"), fs::perms::owner_all);
  const std::vector<std::string> command = {
      "run", problems_,  "--out",
      out_,  "--config", write("config.json", R"({"workers": [], "executor": {"kind": "offline", "device": "cpu"}})")};
  ProcessSpec full = spec_for(command);
  full.environment["CXX"] = scratch_.path() / "tools/bin/c++";
  EXPECT_THAT(run_process(full).out, ::testing::AllOf(HasSubstr("retry: attempt 1"), HasSubstr("the disk is full"),
                                                      Not(HasSubstr("COMPILE_ERROR"))));
  EXPECT_EQ(forge::Run(out_).ledger().run().spent.attempts, 0);
  EXPECT_THAT(call(0, command), HasSubstr("1 pending"));
}

TEST_F(CommandTest, SlurmIsAskedForTimeAndMemoryAndForEveryPartition) {
  write_file(problems_ / "double/solutions/mine.cpp", kDoubler);
  for (const std::string program : {"sbatch", "squeue", "scancel"}) {
    const std::string script =
        fmt::format("#!/bin/sh\necho {} \"$*\" >> {}/calls\n", program, scratch_.path().string());
    fs::permissions(write("bin/" + program, script), fs::perms::owner_all);
  }
  ProcessSpec spec =
      spec_for({"run", problems_, "--out", out_, "--config",
                write("config.json",
                      R"({"workers": [], "executor": {"kind": "slurm", "device": "cpu", "poll_seconds": 0.01}})")});
  spec.environment["PATH"].insert(0, scratch_.path().string() + "/bin:");
  Process run(spec);
  await([&](Ledger&) {
    return fs::exists(scratch_.path() / "calls") && contains(read_file(scratch_.path() / "calls"), "--job-name");
  });
  EXPECT_THAT(read_file(scratch_.path() / "calls"),
              ::testing::AllOf(HasSubstr("squeue --all "), HasSubstr("sbatch --time=30 --mem=32G --exclusive")));
}

TEST_F(CommandTest, BadCallsAreNamedAndLeaveNothingBehind) {
  EXPECT_THAT(call(2, {"run", scratch_.path() / "absent", "--out", out_}), HasSubstr("absent: no such folder"));
  EXPECT_THAT(call(2, {"run", problems_, "--out", out_, "--attempts", "-1"}), HasSubstr("must not be negative"));
  EXPECT_THAT(call(2, {"run", problems_, "--out", out_, "--config", write("c.json", "{\"x\": 1}")}),
              HasSubstr("c.json:1: x"));
  EXPECT_THAT(call(2, {"status", out_}), HasSubstr("not a run's folder"));
  EXPECT_FALSE(fs::exists(out_));
  write_file(out_ / "best/mine.cu", "precious");
  EXPECT_THAT(call(2, {"run", problems_, "--out", out_}), HasSubstr("a run would overwrite its best"));
}

}  // namespace
}  // namespace wd::forge
