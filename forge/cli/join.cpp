// next, submit and withdraw: how an agent or a person joins a run.
#include <memory>

#include "base/error.h"
#include "forge/campaign/manual.h"
#include "forge/campaign/workers/briefing.h"
#include "forge/cli/command.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr int kNoMoreWork = 3;

struct Settings {
  std::string run;
  Visitor visitor;
  std::string language;
  std::string file;
  std::string note;
  int attempt = 0;
};

void tell(Run& run, const Attempt& attempt) {
  fmt::print("{}\n", feedback_on(run, attempt));
  if (std::fflush(stdout) == 0) run.ledger().mark_told(attempt);
}

int next(const Settings& settings) {
  Run run(settings.run);
  const Orders orders = next_orders(run, settings.visitor, settings.language);
  for (const Attempt& attempt : orders.news) tell(run, attempt);
  if (!orders.turn) {
    fmt::print("Nothing to do: {}.\n", orders.why_none);
    return kNoMoreWork;
  }
  fmt::print("{}", printable(fmt::format("Problem: {}\nWhy: {}\nFolder: {}\nRead PROTOCOL.md and TASK.md there, then: "
                                         "warpforge submit {} FILE --worker {} --note \"the idea\"\n",
                                         run.ledger().track(orders.turn->track).label(), orders.turn->reason,
                                         orders.folder.string(), shell_quoted(run.folder()), orders.turn->name)));
  return 0;
}

int submit(const Settings& settings) {
  Run run(settings.run);
  const Admission admission = submit_file(run, settings.visitor, settings.file, settings.note, interruption());
  if (admission.attempt == 0) {
    fmt::print("Not judged: {}.\n", admission.refusal);
    return kNoMoreWork;
  }
  const Attempt attempt = run.ledger().attempt(admission.attempt);
  if (admission.repeat) fmt::print("This candidate was submitted before, and is not counted again.\n");
  tell(run, attempt);
  if (attempt.stage == stage::kLost) return kBadCall;
  return attempt.stage == stage::kFailed ? 1 : 0;
}

int withdraw(const Settings& settings) {
  Run run(settings.run);
  withdraw_attempt(run, settings.visitor, settings.attempt);
  tell(run, run.ledger().attempt(settings.attempt));
  return 0;
}

void add_worker(Arguments& arguments, Settings& settings) {
  arguments.add("RUN_DIR", settings.run, "The run's folder");
  arguments.add("--worker", settings.visitor.worker, "Your name in the run; by default $WARPFORGE_WORKER, or guest");
}

void add_visitor(Arguments& arguments, Settings& settings, const char* problem_help) {
  add_worker(arguments, settings);
  arguments.add("--problem", settings.visitor.problem, problem_help);
}

Action declare_next(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  add_visitor(arguments, *settings, "Take this problem, and not the planner's choice");
  arguments.add("--language", settings->language, "With --problem: in this one of the run's languages");
  return [settings] { return next(*settings); };
}

Action declare_submit(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  add_visitor(arguments, *settings, "The problem, if it is not the one that `next` gave");
  arguments.add("FILE", settings->file, "A solution.json, or a .cu, .cpp or .py file");
  arguments.add("--note", settings->note, "The idea, in a line, for other workers and the report");
  return [settings] { return submit(*settings); };
}

Action declare_withdraw(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  add_worker(arguments, *settings);
  arguments.add("ATTEMPT", settings->attempt, "Its number");
  return [settings] { return withdraw(*settings); };
}

const Command kNext("next", "Collect your verdicts, and take a problem from a run", declare_next);
const Command kSubmit("submit", "Have a candidate judged in a run", declare_submit);
const Command kWithdraw("withdraw", "Take back a pending attempt of yours in an offline run", declare_withdraw);

}  // namespace
}  // namespace wd::forge
