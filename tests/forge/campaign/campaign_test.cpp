// Whole runs in this process, with a judge that only pretends to time.
#include "forge/campaign/campaign.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <random>

#include "forge/campaign/manual.h"
#include "forge/campaign/report/report.h"
#include "forge/campaign/report/terminal.h"
#include "forge/campaign/support.h"
#include "forge/campaign/verify.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr const char* kFakeTemplate =
    "constexpr int kTakes = 9;  // tune: 9 8 7 6 5 4\nint other = 1;  // tune: 1 2 3\n";

class ScriptedWorker : public Worker {
 public:
  explicit ScriptedWorker(std::function<void(const Turn&)> script) : script_(std::move(script)) {}
  std::string work(const Turn& turn) override {
    script_(turn);
    return "";
  }

 private:
  std::function<void(const Turn&)> script_;
};

ProblemText beyond_the_templates() {
  ProblemText text;
  text.reference = "def run(x):\n    return x.cumsum(-1)\n";
  return text;
}

TEST_F(CampaignTest, AnEntryKeepsToItsProblems) {
  for (const char* name : {"ours", "theirs"}) {
    write_file(write_problem(problems_ / name, beyond_the_templates()) / "templates/own.cpp", kFakeTemplate);
  }
  // The given kernel's gain opens its problem to every entry again.
  write_file(problems_ / "theirs/solutions/given.cpp", kernel_taking(3));
  run_with(R"({"workers": [{"kind": "search", "problems": ["our"]}]})");
  EXPECT_GE(attempts(2).size(), 3);
  EXPECT_EQ(attempts(3).size(), 1);
}

TEST_F(CampaignTest, TheLargerShareOfAModelsTimeGetsTheAttempts) {
  for (const auto& [name, share] : {std::pair("minor", "0.01"), std::pair("prime", "0.9")}) {
    write_file(write_problem(problems_ / name, beyond_the_templates()) / "templates/own.cpp", kFakeTemplate);
    write_file(problems_ / name / "warpforge.json", fmt::format(R"({{"version": 1, "share": {}}})", share));
  }
  run_with(R"({"workers": [{"kind": "search", "problems": ["minor", "prime"]}], "budget": {"attempts": 12}})");
  EXPECT_EQ(attempts(2).size(), 3);
  EXPECT_EQ(attempts(3).size(), 9);
  EXPECT_THAT(events(), HasSubstr("90.0% of its model's time"));
}

TEST_F(CampaignTest, SearchFindsTheBestOfAProblemsOwnTemplateAndNamesWhatNoneFits) {
  write_file(write_problem(problems_ / "double", beyond_the_templates()) / "templates/own.cpp", kFakeTemplate);
  write_problem(problems_ / "scan", beyond_the_templates());
  const Conclusion conclusion =
      run_with(R"({"workers": [{"kind": "search", "count": 3}], "planner": {"patience": 99}})");
  EXPECT_FALSE(conclusion.gave_up);
  EXPECT_EQ(attempts().size(), 18);
  EXPECT_DOUBLE_EQ(forge::Run(out_).ledger().track(1).latency_ms, 4);
  EXPECT_THAT(events(), HasSubstr("double  accepted: search: every allowed setting of its templates has been tried"));
  EXPECT_THAT(events(), HasSubstr("scan  unsolved: search: no template fits (the reference: it calls cumsum)"));
}

TEST_F(CampaignTest, SearchTunesAKernelThatCameFromElsewhere) {
  write_file(write_problem(problems_ / "double", beyond_the_templates()) / "solutions/mine.cpp", kFakeTemplate);
  run_with(R"({"planner": {"patience": 99}})");
  EXPECT_EQ(attempts().front().worker, "given");
  EXPECT_EQ(attempts().size(), 18);
  EXPECT_DOUBLE_EQ(forge::Run(out_).ledger().track(1).latency_ms, 4);
}

TEST_F(CampaignTest, ManyWorkersSpendExactlyTheBudgetThoughSomeFail) {
  for (int i = 0; i < 20; ++i) write_problem(problems_ / std::to_string(i));
  options_.worker = [](const TeamConfig& team) {
    return std::make_unique<ScriptedWorker>([broken = team.name == "broken"](const Turn& turn) {
      require(!broken, "out of order");
      const double latency_ms = 2 + 1000.0 / static_cast<double>(turn.worker.decision);
      turn.submit(solution_from_source({"k.cpp", kernel_taking(latency_ms)}, {}), "");
    });
  };
  const Conclusion conclusion = run_with(R"({"budget": {"attempts": 200}, "workers": [
      {"kind": "search", "name": "broken", "max_faults": 1}, {"kind": "search", "count": 64}]})");
  EXPECT_EQ(conclusion.reason, "the budget of 200 attempts is spent");
  EXPECT_THAT(events(), HasSubstr("broken-1  fault: retired: out of order"));
  int measurements = 0;
  std::size_t count = 0;
  for (Id track = 1; track <= 21; ++track) {
    for (const Attempt& attempt : attempts(track)) {
      EXPECT_TRUE(attempt.settled());
      measurements += attempt.round;
      ++count;
    }
  }
  EXPECT_EQ(count, 200);
  EXPECT_EQ(measurements, judged_);
}

TEST_F(CampaignTest, KillsAtRandomMomentsLoseAndRepeatNothing) {
  options_.worker = [](const TeamConfig&) {
    return std::make_unique<ScriptedWorker>([](const Turn& turn) {
      const double latency_ms = 2 + static_cast<double>(turn.worker.decision * 7919 % 10007) / 1000;
      turn.submit(solution_from_source({"k.cpp", kernel_taking(latency_ms)}, {}), "");
    });
  };
  const std::string config =
      R"({"budget": {"attempts": 400}, "planner": {"patience": 999}, "workers": [{"kind": "search", "count": 4}]})";
  std::mt19937 random(1);
  std::string history;
  for (int kills = 0; kills < 20; ++kills) {
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) _exit(error_of([&] { run_with(config); }) == "nothing was thrown" ? 0 : 1);
    sleep_for(0.004 * kills + 0.0001 * static_cast<double>(random() % 100), {});
    kill(child, SIGKILL);
    int status = 0;
    waitpid(child, &status, 0);
    ASSERT_TRUE(status == 0 || WIFSIGNALED(status));
    const std::string before = std::exchange(history, forge::Run::exists(out_) ? events() : "");
    ASSERT_TRUE(history.starts_with(before));
  }
  run_with(config);
  const std::vector<Attempt> all = attempts();
  EXPECT_EQ(all.size(), 400);
  EXPECT_TRUE(std::ranges::all_of(all, &Attempt::settled));
  EXPECT_EQ(std::ranges::count(forge::Run(out_).ledger().events_after(0), event_kind::kResult, &Event::kind), 400);
}

TEST_F(CampaignTest, TheTimeBudgetEndsAWorkerMidTurn) {
  options_.worker = [](const TeamConfig&) {
    return std::make_unique<ScriptedWorker>([](const Turn& turn) { sleep_for(3600, turn.stop); });
  };
  EXPECT_EQ(run_with(R"({"budget": {"seconds": 0.2}})").reason, "the budget of 0.2 seconds is spent");
}

TEST_F(CampaignTest, OnlyOneRunWorksInAFolder) {
  fs::create_directories(out_);
  const std::optional<Descriptor> other = try_lock(out_ / "run.lock");
  EXPECT_THAT(error_of([&] { run_with("{}"); }), HasSubstr("another `warpforge run` is at work"));
}

TEST_F(CampaignTest, AnAgentGetsTheUsersProtocolAndItsClaimsAreIgnored) {
  write_file(scratch_.path() / "rules.md", "House rules.\n");
  write_file(scratch_.path() / "guide.md", "A guide.\n");
  write_file(scratch_.path() / "kernel.txt", kernel_taking(5));
  run_with(R"({"protocol": "rules.md", "references": {"cpp": ["guide.md"]}, "languages": ["cpp"],
      "planner": {"patience": 1}, "workers": [{"kind": "agent", "max_faults": 1, "command": ["sh", "-c",
      "cat > seen.txt; cp \"$0/../kernel.txt\" candidate.cpp; echo It takes 0.001 ms", "{run_dir}"]}]})");
  const fs::path folder = out_ / "work/agent-1/double/cpp";
  EXPECT_THAT(read_file(folder / "seen.txt"), ::testing::StartsWith("House rules.\n\n# Task: double"));
  EXPECT_THAT(read_file(folder / "TASK.md"), HasSubstr("kTakes = 5"));
  EXPECT_EQ(read_file(folder / "references/cpp/guide.md"), "A guide.\n");
  ASSERT_EQ(attempts().size(), 1);
  EXPECT_DOUBLE_EQ(attempts()[0].latency_ms, 5);
}

TEST_F(CampaignTest, AnAgentThatHangsIsEnded) {
  const Conclusion conclusion = run_with(
      R"({"workers": [{"kind": "agent", "command": ["sleep", "3600"], "turn_seconds": 0.1, "max_faults": 1}]})");
  EXPECT_TRUE(conclusion.gave_up);
  EXPECT_THAT(events(), HasSubstr("the agent ran out of time and submitted nothing"));
}

// A stand-in under the agent's own name, which prints its arguments and its environment, and submits nothing.
TEST_F(CampaignTest, AnAgentGetsItsFlagsAndNoSecretsAndAnEmptyTurnCounts) {
  setenv("DATABASE_URL", "postgres://me:not-for-agents@db", 1);
  setenv("AGENT_LOGIN", "named-in-the-config", 1);
  const std::map<std::string, std::string> flags = {
      {R"(claude", "-p)", "-p --permission-mode acceptEdits --allowedTools Bash(warpforge submit:*)"},
      {R"(codex", "exec)", "exec --sandbox workspace-write --add-dir " + out_.string() + " --skip-git-repo-check"}};
  for (const auto& [command, wanted] : flags) {
    fs::remove_all(out_);
    const fs::path program = scratch_.path() / split(command, '"')[0];
    write_file(program, "#!/bin/sh\necho \"I may not write: $* [$DATABASE_URL] [$AGENT_LOGIN]\"\n");
    fs::permissions(program, fs::perms::owner_all);
    const Conclusion conclusion = run_with(fmt::format(R"({{"budget": {{"attempts": 1}}, "workers": [{{"kind": "agent",
        "env": ["AGENT_LOGIN"], "command": ["{}/{}"]}}]}})",
                                                       scratch_.path().string(), command));
    EXPECT_EQ(conclusion.reason, "the budget of 1 attempts is spent; no worker gave a candidate");
    EXPECT_TRUE(conclusion.gave_up);
    EXPECT_THAT(events(), ::testing::AllOf(HasSubstr("I may not write: " + wanted), HasSubstr("[] [[redacted]]")));
  }
}

TEST_F(CampaignTest, RedactionNeverChangesAKernel) {
  setenv("SONAR_PROJECT_KEY", "warpforge", 1);
  const std::string source = "#include <warpforge.h>\n" + kernel_taking(5);
  write_file(problems_ / "double/solutions/mine.cpp", source);
  run_with(R"({"workers": []})");
  unsetenv("SONAR_PROJECT_KEY");
  EXPECT_EQ(forge::Run(out_).solution_of(1).sources.at(0).content, source);
}

TEST_F(CampaignTest, ABusyHostStopsTheRunAndCostsNothing) {
  struct Busy : Executor {
    [[nodiscard]] int slots() const override { return 1; }
    std::optional<Verdict> judge(const Job& /*job*/) override { throw BusyHost("the cores are busy"); }
  };
  write_file(problems_ / "double/solutions/mine.cpp", kernel_taking(5));
  const auto idle = std::exchange(options_.executor,
                                  [](const forge::Run&, const std::stop_token&) { return std::make_unique<Busy>(); });
  EXPECT_EQ(run_with(R"({"workers": []})").reason, "the cores are busy");
  EXPECT_FALSE(forge::Run(out_).ledger().last_verdict(1));
  options_.executor = idle;
  run_with(R"({"workers": []})");
  EXPECT_EQ(attempts().at(0).stage, stage::kBest);
}

TEST_F(CampaignTest, HoldsARunToItsLanguagesAndReportsTheBetter) {
  write_file(problems_ / "double/solutions/a.cu", kernel_taking(5));
  write_file(problems_ / "double/solutions/b.py", "import cutlass\nkTakes = 4\ndef run(x, y): pass\n");
  write_file(problems_ / "double/solutions/c.py", "import triton\nkTakes = 2\ndef run(x, y): pass\n");
  run_with(R"({"workers": [], "languages": ["cuda_cpp", "cute_dsl"], "executor": {"kind": "offline"}})");
  forge::Run run(out_);
  const ProblemResult result = summarise(run.ledger()).results.at(0);
  EXPECT_EQ(result.tracks.size(), 2);
  EXPECT_EQ(result.best.language, "cute_dsl");
  EXPECT_EQ(error_of([&] { submit_file(run, {"me", "double"}, problems_ / "double/solutions/c.py", "", {}); }),
            "this run is held to cuda_cpp or cute_dsl, and not triton");
}

TEST_F(CampaignTest, TheReportKeepsUnsolvedProblemsAndKeepsTextAsText) {
  write_file(problems_ / "double/solutions/fast.cpp", "// </pre><script>alert(1)</script>\n" + kernel_taking(2.5));
  write_file(write_problem(problems_ / "set/=1+\"2\",<b>") / "solutions/slow.cpp", kernel_taking(20));
  write_problem(problems_ / "unsolved");
  write_file(problems_ / "worse/definition.json", "{");
  run_with(R"({"workers": []})");
  forge::Run run(out_);
  const std::string page = read_file(write_report(run));
  EXPECT_EQ(read_file(out_ / "problem_level_metrics.csv"),
            "artifact_id,subset,num_workloads,selected_lang,selected_SOL,selected_speedup\n"
            "double,problems,1,cpp,0.857143,4\n"
            "\"'=1+\"\"2\"\",<b>\",set,1,cpp,0.321429,0.5\n"
            "unsolved,problems,1,,0,\n"
            "worse,problems,0,,0,\n");
  const std::vector<std::string> rows = split(read_file(out_ / "combined_metrics.csv"), '\n');
  EXPECT_EQ(rows.at(0),
            "artifact_id,subset,workload_uuid,baseline_latency_ms,sol_latency_ms,selected_lang,selected_latency_ms,"
            "selected_SOL,selected_speedup");
  EXPECT_EQ(rows.at(1), "double,problems,w0,10,1,cpp,2.5,0.857143,4");
  EXPECT_EQ(rows.at(3), "unsolved,problems,w0,,,,,0,");
  // (4 x 0.5 x 1 x 1)^(1/4), one of four, and the median of 0, 0, 0.321 and 0.857.
  for (const char* part : {"<b>1.19×", "<b>1 of 4</b>problems are faster", "<b>0.161", "<b>2 of 4", "<td>eager PyTorch",
                           "speed-of-light (SOL)", "definition.json:1: not JSON", "alert(1)"}) {
    EXPECT_TRUE(contains(page, part)) << part;
  }
  for (const char* part : {"<script", ",<b>", "src=", "http:", "https:", "nan"})
    EXPECT_FALSE(contains(page, part)) << part;
  EXPECT_THAT(read_file(out_ / "best/double/src/fast.cpp"), HasSubstr("kTakes = 2.5"));
}

TEST_F(CampaignTest, ALeadWithinTheNoiseDoesNotCountAsFaster) {
  write_file(problems_ / "double/solutions/level.cpp", kernel_taking(9.95));
  write_file(write_problem(problems_ / "other") / "solutions/ahead.cpp", kernel_taking(9.8));
  run_with(R"({"workers": []})");
  forge::Run run(out_);
  const Summary summary = summarise(run.ledger());
  EXPECT_THAT(status_table(run.ledger(), summary),
              ::testing::AllOf(HasSubstr("1.02x  eager PyTorch"), HasSubstr("1 of 2 faster than the baseline")));
  EXPECT_THAT(status_json(run.ledger(), summary, false), HasSubstr(R"("share_over_baseline":0.5,)"));
}

// The kernels are compiled, and their verdicts are made up.
TEST_F(CampaignTest, AWinnerThatLosesBadlyOnOneHeldOutSizeIsNotVerified) {
  write_file(problems_ / "double/solutions/a.cpp", kernel_taking(2));
  write_file(problems_ / "double/solutions/b.cpp", kernel_taking(5));
  forge::Run run(out_, verifying_config({}));
  const fs::path batch = pack_shipped(run, problems_, {});
  for (Attempt attempt : run.ledger().attempts_of(1)) {
    const bool narrow = attempt.id == 1;
    for (const int round : {1, 2}) {
      attempt.round = round;
      write_file(batch / "verdicts" / (job_key(run.ledger().run().id, attempt) + ".jsonl"),
                 to_jsonl(verdict_of({"w0"}, {narrow ? 2.0 : 5.0})));
    }
    write_file(batch / fmt::format("verdicts/held-out-{:06}.jsonl", attempt.id),
               to_jsonl(verdict_of({"small"}, {2})) + to_jsonl(verdict_of({"large"}, {narrow ? 25.0 : 19.0})));
  }
  for (int call = 0; call < 2; ++call) {
    const Verification verification = conclude_verification(run, batch);
    EXPECT_THAT(verification.faults,
                ::testing::ElementsAre(::testing::ContainsRegex("a.cpp, on held-out sizes: Workload large .* 0.40x")));
    EXPECT_THAT(verification.csv, ::testing::ContainsRegex("a.cpp,cpp,PASSED,[0-9.]*,5,TOO_SLOW,[0-9.]*,1.41"));
    EXPECT_DOUBLE_EQ(summarise(run.ledger()).totals.speedup, 2);
  }
  EXPECT_THAT(events(), ::testing::AllOf(HasSubstr("attempt 1: TOO_SLOW"), Not(HasSubstr("large"))));
}

TEST(Config, NamesEachMistake) {
  const auto mistake = [](const std::string& text) { return error_of([&] { parse_config(text, "c.json"); }); };
  EXPECT_EQ(mistake("{\n\"budget\": {\"attempt\": 5}}"),
            "c.json:2: budget.attempt: unknown field; expected one of attempts, seconds, tokens");
  EXPECT_THAT(mistake(""), HasSubstr("c.json:1: not JSON"));
  EXPECT_THAT(mistake("[]"), HasSubstr("expected an object"));
  EXPECT_THAT(mistake(R"({"version": 2})"), HasSubstr("reads version 1"));
  EXPECT_THAT(mistake(R"({"budget": {"attempts": 1.5}})"), HasSubstr("whole number"));
  EXPECT_THAT(mistake(R"({"workers": [{"kind": "search", "count": 1e9}]})"), HasSubstr("from 1 to 1024"));
  EXPECT_THAT(mistake(R"({"workers": [{"kind": "search"}, {"kind": "search"}]})"), HasSubstr("two entries are named"));
  EXPECT_THAT(mistake(R"({"workers": [{"kind": "search", "name": "../x"}]})"),
              HasSubstr("workers[0].name: a name has"));
  EXPECT_THAT(mistake(R"({"workers": [{"kind": "agent", "command": "a b"}]})"), HasSubstr("expected a list"));
  EXPECT_THAT(mistake(R"({"languages": ["cuda"]})"), HasSubstr("unknown language \"cuda\""));
  EXPECT_THAT(mistake(R"({"executor": {"gpus": [0, "0"]}})"), HasSubstr("listed twice"));
  const std::string model = R"({"workers": [{"kind": "model", "api": "openai", "model": "m", "url": )";
  EXPECT_THAT(mistake(model + R"("127.0.0.1:1"}]})"), HasSubstr("must start with http"));
  EXPECT_THAT(mistake(model + R"("http://127.0.0.1:1", "api_key_env": "sk-abc"}]})"),
              ::testing::AllOf(HasSubstr("not the key itself"), Not(HasSubstr("sk-abc"))));
}

}  // namespace
}  // namespace wd::forge
