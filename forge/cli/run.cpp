#include <cmath>
#include <csignal>
#include <memory>

#include "base/error.h"
#include "forge/campaign/campaign.h"
#include "forge/campaign/executors/offline.h"
#include "forge/campaign/report/report.h"
#include "forge/campaign/report/terminal.h"
#include "forge/cli/judging.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr int kInterrupted = 130;

struct Settings {
  std::string problems;
  std::string out;
  std::string config;
  int attempts = 0;
  double seconds = 0;
  bool no_workers = false;
};

Config config_for(const Settings& settings) {
  require(settings.attempts >= 0, "--attempts must not be negative");
  require(settings.seconds >= 0 && std::isfinite(settings.seconds), "--seconds must be a number, 0 or more");
  Config config;
  if (!settings.config.empty()) {
    config = parse_config(read_text(settings.config), settings.config);
  } else if (Run::exists(settings.out)) {
    config = resumed_config(Run(settings.out).ledger().run().terms);
  }
  if (settings.attempts > 0) config.terms.budget.attempts = settings.attempts;
  if (settings.seconds > 0) config.terms.budget.seconds = settings.seconds;
  config.executor.judge.on_wait = warn;
  return config;
}

int optimise(const Settings& settings) {
  std::signal(SIGPIPE, SIG_IGN);  // a closed log must not end an unattended run
  Config config = config_for(settings);
  CampaignOptions options;
  options.problems = survey_problems(settings.problems, settings.out);
  options.start_workers = !settings.no_workers;
  options.stop = interruption();
  check_sandbox();
  Run run(settings.out, std::move(config));
  Progress progress(run.ledger(), stdout);
  options.on_progress = [&] { progress.update(); };
  const Conclusion conclusion = run_campaign(run, options);
  progress.finish();
  print("\n" + status_table(run.ledger(), summarise(run.ledger())));
  print(fmt::format("Report: {}\n", write_report(run).string()));
  if (run.is_offline() && !awaiting_verdicts(run.ledger()).empty()) {
    print(fmt::format("Next: warpforge batch-export {} BATCH_DIR\n", shell_quoted(settings.out)));
  }
  if (options.stop.stop_requested()) return kInterrupted;
  return conclusion.gave_up ? 1 : 0;
}

Action declare(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  arguments.add("PROBLEMS_DIR", settings->problems, "A problem's folder, or a folder of them");
  arguments.add_required("--out", settings->out, "The run's folder; a run that is already there is resumed");
  arguments.add("--config", settings->config, "Workers, executor, languages and budgets, in JSON");
  arguments.add("--attempts", settings->attempts, "The most attempts, over all starts of this run");
  arguments.add("--seconds", settings->seconds, "The most time, over all starts of this run");
  arguments.add("--no-workers", settings->no_workers, "Only judge the problems' solutions/ and what is queued");
  return [settings] { return optimise(*settings); };
}

const Command kRun("run", "Optimise a folder of problems, unattended", declare);

}  // namespace
}  // namespace wd::forge
