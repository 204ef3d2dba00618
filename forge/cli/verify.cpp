#include "forge/campaign/verify.h"

#include <memory>

#include "base/error.h"
#include "forge/campaign/report/report.h"
#include "forge/campaign/report/terminal.h"
#include "forge/cli/judging.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

struct Settings {
  std::string problems;
  std::string out;
  std::string arch;
  bool pack = false;
  JudgingSettings judging;
};

int verify(const Settings& settings) {
  require(fs::is_directory(settings.problems), "{}: no such folder", settings.problems);
  Config config = verifying_config(target_named(settings.arch));
  require(!Run::exists(settings.out) || Run(settings.out).config().terms.config == config.terms.config,
          "{}: it holds another run; choose another folder", settings.out);
  Run run(settings.out, std::move(config));
  const fs::path batch = pack_shipped(run, settings.problems, interruption());
  if (settings.pack) return 0;
  work_on_batch(batch, settings.judging);
  if (settings.judging.prepare) return 0;
  const Verification verification = conclude_verification(run, batch);
  const fs::path page = write_report(run, {{"shipped_kernels.csv", verification.csv}});
  if (!settings.judging.json) {
    print(fmt::format("{}Report: {}\n", status_table(run.ledger(), summarise(run.ledger())), page.string()));
  }
  for (const std::string& fault : verification.faults) fmt::print(stderr, "{}\n", printable(fault));
  return verification.faults.empty() ? 0 : 1;
}

Action declare(Arguments& arguments) {
  auto settings = std::make_shared<Settings>();
  arguments.add("PROBLEMS_DIR", settings->problems, "A problem's folder, or a folder of them");
  arguments.add_required("--out", settings->out, "Where the report goes; what was judged there is not judged again");
  arguments.add("--arch", settings->arch, "The judging host's device, such as sm_90a or cpu; by default this host's");
  arguments.add("--pack", settings->pack, "Only compile, for the same command on a host that has the device");
  add_batch_arguments(arguments, settings->judging);
  add_judging_arguments(arguments, settings->judging);
  return [settings] { return verify(*settings); };
}

const Command kVerify("verify", "Judge a suite's shipped kernels again, and rebuild its report", declare);

}  // namespace
}  // namespace wd::forge
