#include "forge/campaign/verify.h"

#include "base/error.h"
#include "forge/campaign/campaign.h"
#include "forge/campaign/executors/offline.h"
#include "forge/campaign/report/report.h"
#include "forge/campaign/report/summary.h"
#include "forge/judge/batch.h"

namespace wd::forge {
namespace {

std::string held_out_job(const Attempt& attempt) { return fmt::format("held-out-{:06}", attempt.id); }

std::vector<Attempt> shipped_for(Ledger& ledger, const ProblemResult& result) {
  std::vector<Attempt> attempts;
  for (const Track& track : result.tracks) {
    for (Attempt& attempt : ledger.attempts_of(track.id)) attempts.push_back(std::move(attempt));
  }
  return attempts;
}

std::string figures_of(const std::optional<Verdict>& verdict) {
  if (!verdict) return ",,";
  if (!verdict->passed()) return fmt::format("{},,", name_of(verdict->status()));
  return fmt::format("{},{:.6g},{:.6g}", name_of(verdict->status()), verdict->sol_score(), verdict->speedup());
}

}  // namespace

Config verifying_config(const Target& target) {
  const bool cuda = target.device == Device::kCuda;
  require(target.arch.find_first_of("\"\\") == std::string::npos, "\"{}\" is not an architecture", target.arch);
  const std::string device = cuda ? fmt::format(R"("cuda", "arch": "{}")", target.arch) : R"("cpu")";
  return parse_config(fmt::format(R"({{"executor": {{"kind": "offline", "device": {}}}}})", device), "verify");
}

fs::path pack_shipped(Run& run, const fs::path& problems, const std::stop_token& stop) {
  fs::path batch = run.folder() / "batch";
  const fs::path mark = batch / "packed";
  if (fs::exists(mark)) return batch;
  CampaignOptions options;
  options.problems = survey_problems(problems, run.folder());
  options.start_workers = false;
  options.stop = stop;
  run_campaign(run, options);
  fs::create_directories(batch / "jobs");
  fs::create_directories(batch / "verdicts");
  export_batch(run, batch, true, stop);
  CompileOptions compiling;
  compiling.stop = stop;
  for (const ProblemResult& result : summarise(run.ledger()).results) {
    if (!fs::exists(fs::path(result.problem.directory) / kHeldOutFile)) continue;
    for (const Attempt& attempt : shipped_for(run.ledger(), result)) {
      add_to_batch(batch, held_out_job(attempt), load_held_out(result.problem.directory), run.solution_of(attempt.id),
                   run.target(), compiling);
    }
  }
  write_file(mark, "");
  return batch;
}

Verification conclude_verification(Run& run, const fs::path& batch) {
  import_batch(run, batch);
  const std::map<std::string, Verdict> verdicts = read_batch_verdicts(batch);
  Verification verification;
  verification.csv = "artifact_id,file,lang,status,SOL,speedup,held_out_status,held_out_SOL,held_out_speedup\n";
  for (const ProblemResult& result : summarise(run.ledger()).results) {
    if (!result.solved()) verification.faults.push_back(result.problem.name + ": no shipped kernel passed");
    for (const Attempt& attempt : shipped_for(run.ledger(), result)) {
      const auto check = [&](const std::optional<Verdict>& verdict, const char* where) {
        if (verdict && verdict->passed()) return;
        verification.faults.push_back(fmt::format("{}: {}{}: {}", result.problem.name, attempt.note, where,
                                                  verdict ? verdict->reason() : "not judged"));
      };
      const std::optional<Verdict> tuned = run.ledger().last_verdict(attempt.id);
      check(tuned, "");
      std::optional<Verdict> held_out;
      if (const auto found = verdicts.find(held_out_job(attempt)); found != verdicts.end()) held_out = found->second;
      if (has_job(batch, held_out_job(attempt))) check(held_out, ", on held-out sizes");
      verification.csv += fmt::format("{},{},{},{},{}\n", csv_cell(result.artifact()), csv_cell(attempt.note),
                                      attempt.language, figures_of(tuned), figures_of(held_out));
    }
  }
  return verification;
}

}  // namespace wd::forge
