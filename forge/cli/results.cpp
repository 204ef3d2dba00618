// status and report.
#include <memory>

#include "base/error.h"
#include "forge/campaign/report/report.h"
#include "forge/campaign/report/terminal.h"
#include "forge/campaign/threads.h"
#include "forge/campaign/workers/briefing.h"
#include "forge/cli/command.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

struct Settings {
  std::string run;
  bool json = false;
  bool decisions = false;
  int attempt = 0;
};

void show_attempt(Run& run, Id id) {
  const Attempt attempt = run.ledger().attempt(id);
  fmt::print("{}", feedback_on(run, attempt));
  for (const Source& source : run.solution_of(id).sources) {
    fmt::print("{}", printable(fmt::format("\n==== {}, by {}\n{}", source.path, attempt.worker, source.content)));
  }
}

int status(const Settings& settings) {
  Run run(settings.run);
  Ledger& ledger = run.ledger();
  if (settings.attempt != 0) {
    show_attempt(run, settings.attempt);
  } else if (settings.decisions) {
    for (const Event& event : ledger.events_after(0)) fmt::print("{}", describe_event(ledger, event));
  } else {
    const bool live = is_locked(run.run_lock());
    const Summary summary = summarise(ledger);
    fmt::print("{}", settings.json ? status_json(ledger, summary, live)
                                   : status_table(ledger, summary) + (live ? "Running.\n" : "Not running.\n"));
  }
  return 0;
}

Action declare_status(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  arguments.add("RUN_DIR", settings->run, "The run's folder");
  arguments.add("--json", settings->json, "Print the status as one JSON object");
  arguments.add("--decisions", settings->decisions, "List every decision and result, with its reason");
  arguments.add("--attempt", settings->attempt, "Show this attempt's verdict and source");
  return [settings] { return status(*settings); };
}

Action declare_report(Arguments& arguments) {
  auto folder = std::make_shared<std::string>();
  arguments.add("RUN_DIR", *folder, "The run's folder");
  return [folder] {
    Run run(*folder);
    fmt::print("{}\nReport: {}\n", describe_totals(summarise(run.ledger()).totals), write_report(run).string());
    return 0;
  };
}

const Command kStatus("status", "Show how a run stands", declare_status);
const Command kReport("report", "Write a run's CSV files, best solutions and page", declare_report);

}  // namespace
}  // namespace wd::forge
