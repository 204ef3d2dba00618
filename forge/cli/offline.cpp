// batch-export and batch-import: a run's trips to an offline GPU host.
#include "forge/campaign/executors/offline.h"

#include <memory>

#include "base/error.h"
#include "forge/campaign/report/terminal.h"
#include "forge/cli/command.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

struct Settings {
  std::string run;
  std::string batch;
  bool twice = false;
};

int export_jobs(const Settings& settings) {
  Run run(settings.run);
  const int count = export_batch(run, settings.batch, settings.twice, interruption());
  fmt::print("Exported {} attempts.\n", count);
  if (count > 0)
    fmt::print("On the GPU host: warpforge batch-judge {} --fail-fast --counters\n", shell_quoted(settings.batch));
  return 0;
}

int import_verdicts(const Settings& settings) {
  Run run(settings.run);
  Progress progress(run.ledger(), stdout);
  const Import import = import_batch(run, settings.batch);
  progress.finish();
  fmt::print("Recorded {} verdicts, and passed over {} that were known, not needed or another run's. {} pending.\n",
             import.recorded, import.ignored, awaiting_verdicts(run.ledger()).size());
  return 0;
}

Action declare_export(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  arguments.add("RUN_DIR", settings->run, "The run's folder");
  arguments.add("BATCH_DIR", settings->batch, "The folder to carry to the GPU host");
  arguments.add("--twice", settings->twice, "Measure each twice, so that a new best is confirmed on the same trip");
  return [settings] { return export_jobs(*settings); };
}

Action declare_import(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  arguments.add("RUN_DIR", settings->run, "The run's folder");
  arguments.add("BATCH_DIR", settings->batch, "The folder that came back; only its verdicts/ is read");
  return [settings] { return import_verdicts(*settings); };
}

const Command kExport("batch-export", "Write a run's pending attempts into a batch", declare_export);
const Command kImport("batch-import", "Record a judged batch's verdicts in its run", declare_import);

}  // namespace
}  // namespace wd::forge
