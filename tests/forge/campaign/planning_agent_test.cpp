// The planner as an agent: shell scripts and a scripted server stand in for it.
#include "forge/campaign/scripted_server.h"
#include "forge/campaign/support.h"
#include "forge/campaign/workers/briefing.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

using ::testing::AllOf;

// Each candidate is new, and takes the same time.
class PlodWorker : public Worker {
 public:
  std::string work(const Turn& turn) override {
    const std::string source = fmt::format("// {}\n{}", turn.worker.decision, kernel_taking(5));
    turn.submit(solution_from_source({"k.cpp", source}, {}), "plod");
    return "";
  }
};

class PlanningAgentTest : public CampaignTest {
 protected:
  PlanningAgentTest() {
    write_problem(problems_ / "other");
    options_.worker = [](const TeamConfig&) { return std::make_unique<PlodWorker>(); };
  }

  // The script gives the replies in turn, and then the last again.
  Conclusion run_planned(const std::vector<std::string>& replies, const std::string& planner,
                         const std::string& rest = "") {
    std::string script =
        "cp standings.json \"$1/seen.json\"; echo x >> \"$1/calls\"; case $(wc -l < \"$1/calls\") in\n";
    for (std::size_t i = 0; i < replies.size(); ++i) {
      script += fmt::format("{}) echo {};;\n", i + 1 < replies.size() ? std::to_string(i + 1) : "*",
                            shell_quoted(replies[i]));
    }
    write_file(scratch_.path() / "planner.sh", script + "esac\n");
    return run_with(fmt::format(R"({{"planner": {{{}, "agent": {{"kind": "command", "max_faults": 2,
        "command": ["sh", "{{run_dir}}/../planner.sh", "{{run_dir}}/.."]}}}}{}}})",
                                planner, rest));
  }

  static std::string plan(const std::string& decisions) { return R"({"decisions": [)" + decisions + "]}"; }
};

TEST_F(PlanningAgentTest, ItsPriorityMovesTheBudgetAndItsDirectionReachesTheWorkers) {
  run_planned({"Here {is} a plan:\n```json\n" +
               plan(R"({"problem": "other", "priority": 100, "direction": "Unroll {it}.", "reason": "It is hot."})") +
               "\n```\nGood {luck}."},
              R"("min_attempts": 1)", R"(, "budget": {"attempts": 8})");
  EXPECT_EQ(attempts(1).size(), 1);
  EXPECT_EQ(attempts(2).size(), 7);
  EXPECT_THAT(events(), AllOf(HasSubstr("other  planner  plan: priority 100, direction \"Unroll {it}.\": It is hot."),
                              HasSubstr("priority 100 from the planner")));
  forge::Run run(out_);
  EXPECT_THAT(task_for(run, run.ledger().track(2)), HasSubstr("## Direction from the planner\n\nUnroll {it}.\n"));
  EXPECT_THAT(task_for(run, run.ledger().track(1)), Not(HasSubstr("Direction")));
}

TEST_F(PlanningAgentTest, ItHasTheLastWordAndCannotKeepARunGoingForEver) {
  const std::string reopen = plan(R"({"problem": "double", "action": "reopen", "reason": "Try harder."})");
  // Both problems are near enough to their bounds after one attempt.
  run_planned({plan(""), reopen}, R"("patience": 2, "near_bound": 0.1, "period": 999)");
  EXPECT_EQ(attempts(1).size(), 1 + 2 * Ledger::kMaxReopenings);
  EXPECT_EQ(attempts(2).size(), 1);
  EXPECT_THAT(events(), AllOf(HasSubstr("plan: no change"), HasSubstr("plan: reopen: Try harder."),
                              HasSubstr("refused: it was reopened 3 times with no new best")));
  EXPECT_THAT(read_file(scratch_.path() / "seen.json"),
              AllOf(HasSubstr(R"("problem":"other","state":"accepted")"), HasSubstr(R"("share_of_bound":0.2)"),
                    HasSubstr(R"("note":"plod","outcome":"5 ms, 2.00x)")));
}

TEST_F(PlanningAgentTest, WhatItAcceptsStaysClosedUntilTheRunGoesWithoutIt) {
  run_with(R"({"budget": {"attempts": 2}})");
  run_planned({plan(R"({"problem": "double", "action": "accept", "reason": "Good enough."})"), plan("")},
              R"("patience": 4, "period": 2)");
  EXPECT_EQ(attempts(1).size(), 1);
  EXPECT_EQ(attempts(2).size(), 5);
  EXPECT_EQ(forge::Run(out_).ledger().track(1).reason, "the planner: Good enough.");
  run_with(R"({"planner": {"patience": 4}})");
  EXPECT_EQ(attempts(1).size(), 5);
}

TEST_F(PlanningAgentTest, ABadDecisionIsRefusedAloneAndABadReplyLeavesTheRuleInCharge) {
  const Conclusion conclusion = run_planned(
      {plan(
           R"({"problem": "absent", "priority": 2, "reason": "r"}, {"problem": "double", "priority": 0, "reason": "r"}, 7,
          {"problem": "double", "action": "accept", "priority": 9, "reason": "r"}, {"problem": "double", "priority": 2},
          {"problem": "other", "priorty": 2, "reason": "r"}, {"problem": "other", "priority": 3, "reason": "Sound."})"),
       R"({"decisions": [{"problem": )"},
      R"("patience": 3, "period": 1)");
  EXPECT_FALSE(conclusion.gave_up);
  for (const char* part :
       {"no problem named \"absent\"", "from 0.01 to 100", "nothing to accept", "reason: missing",
        "priorty: unknown field", "priority 3: Sound.", "the rule goes on alone: its reply is not JSON"}) {
    EXPECT_THAT(events(), HasSubstr(part));
  }
  EXPECT_EQ(forge::Run(out_).ledger().directive(1).priority, 1);
  EXPECT_EQ(attempts(1).size() + attempts(2).size(), 8);
}

TEST_F(PlanningAgentTest, OneThatHangsIsEndedAndRetires) {
  run_with(
      R"({"planner": {"patience": 1, "agent": {"kind": "command", "command": ["sleep", "3600"], "turn_seconds": 0.1,
      "max_faults": 1}}})");
  EXPECT_THAT(events(), HasSubstr("planner  fault: retired: the rule goes on alone: it ran out of time"));
  EXPECT_EQ(attempts(1).size(), 2);
}

TEST_F(PlanningAgentTest, AModelPlansWithinTheTokenBudgetAndItsSecretsStayOut) {
  const std::string key = "made-up-for-the-planner-0123";
  setenv("PLANNER_LOGIN", key.c_str(), 1);
  const std::string reply = plan(R"({"problem": "other", "direction": "Use )" + key + R"(", "reason": "r"})");
  ScriptedServer server({http_error(400, "context_length_exceeded", ""), openai_stream(reply)});
  const Conclusion conclusion =
      run_with(fmt::format(R"({{"budget": {{"tokens": 200}}, "planner": {{"patience": 1, "agent": {{"kind": "model",
      "api": "openai", "model": "m", "api_key_env": "PLANNER_LOGIN", "url": "{}?token=also-to-be-kept-out"}}}}}})",
                           server.url()));
  EXPECT_EQ(conclusion.reason, "the budget of 200 tokens is spent");
  EXPECT_THAT(server.requests().at(1), AllOf(HasSubstr("You plan a run"), HasSubstr(R"(\"problem\":\"other\")")));
  EXPECT_EQ(forge::Run(out_).ledger().directive(2).direction, "Use [redacted]");
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(out_)) {
    const std::string bytes = entry.is_regular_file() ? read_file(entry) : "";
    EXPECT_FALSE(contains(bytes, key) || contains(bytes, "also-to-be-kept-out")) << entry;
  }
}

}  // namespace
}  // namespace wd::forge
