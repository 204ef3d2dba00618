#include "forge/campaign/verify.h"

#include <algorithm>

#include "base/error.h"
#include "forge/campaign/campaign.h"
#include "forge/campaign/executors/executor.h"
#include "forge/campaign/executors/offline.h"
#include "forge/campaign/report/report.h"
#include "forge/campaign/report/summary.h"
#include "forge/judge/batch.h"

namespace wd::forge {
namespace {

constexpr double kLeastHeldOutSpeedup = 0.5;
constexpr std::string_view kTooSlow = "TOO_SLOW";

std::string held_out_job(const Attempt& attempt) { return fmt::format("held-out-{:06}", attempt.id); }

std::vector<Attempt> shipped_for(Ledger& ledger, const ProblemResult& result) {
  std::vector<Attempt> attempts;
  for (const Track& track : result.tracks) {
    for (Attempt& attempt : ledger.attempts_of(track.id)) attempts.push_back(std::move(attempt));
  }
  return attempts;
}

std::string figures_of(const std::optional<Verdict>& verdict, bool too_slow = false) {
  if (!verdict) return ",,";
  if (!verdict->passed()) return fmt::format("{},,", name_of(verdict->status()));
  return fmt::format("{},{:.6g},{:.6g}", too_slow ? kTooSlow : name_of(verdict->status()), verdict->sol_score(),
                     verdict->speedup());
}

// Empty unless it passed, and lost badly on some size. A mean would let wins elsewhere hide that.
std::string worst_loss(const std::optional<Verdict>& held_out) {
  if (!held_out || !held_out->passed()) return "";
  const auto speedup = [](const Trace& trace) { return trace.performance.value().speedup; };
  const Trace& worst = *std::ranges::min_element(held_out->traces, {}, speedup);
  if (speedup(worst) >= kLeastHeldOutSpeedup) return "";
  return fmt::format("Workload {} ({}): it has {:.2f}x of the baseline's speed, and needs {}x.", worst.workload_uuid,
                     worst.axes, speedup(worst), kLeastHeldOutSpeedup);
}

class Results {
 public:
  Results(Ledger& ledger, const fs::path& batch) : ledger_(ledger), verdicts_(read_batch_verdicts(batch)) {}

  std::optional<Verdict> own(const Attempt& attempt) {
    const std::optional<Verdict> recorded = ledger_.last_verdict(attempt.id);
    return recorded ? recorded : find(job_key(ledger_.run().id, attempt));
  }
  [[nodiscard]] std::optional<Verdict> held_out(const Attempt& attempt) const { return find(held_out_job(attempt)); }

 private:
  [[nodiscard]] std::optional<Verdict> find(const std::string& job) const {
    return verdicts_.contains(job) ? std::optional(verdicts_.at(job)) : std::nullopt;
  }

  Ledger& ledger_;
  std::map<std::string, Verdict> verdicts_;
};

// The reasons name no size, since a ledger may later be shown to workers.
void disqualify_by_held_out(Ledger& ledger, Results& results) {
  for (const ProblemResult& result : summarise(ledger).results) {
    for (const Attempt& attempt : shipped_for(ledger, result)) {
      const std::optional<Verdict> held_out = results.held_out(attempt);
      if (!held_out || !results.own(attempt).value_or(Verdict{}).passed()) continue;
      if (!held_out->passed()) {
        ledger.disqualify(attempt.id, std::string(name_of(held_out->status())), "on a held-out size");
      } else if (!worst_loss(held_out).empty()) {
        ledger.disqualify(attempt.id, std::string(kTooSlow),
                          fmt::format("under {}x of the baseline's speed on a held-out size", kLeastHeldOutSpeedup));
      }
    }
  }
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
  Results results(run.ledger(), batch);
  disqualify_by_held_out(run.ledger(), results);  // first, so that another kernel can take the lead
  import_batch(run, batch);
  Verification verification;
  verification.csv = "artifact_id,file,lang,status,SOL,speedup,held_out_status,held_out_SOL,held_out_speedup\n";
  for (const ProblemResult& result : summarise(run.ledger()).results) {
    if (!result.solved()) verification.faults.push_back(result.problem.name + ": no shipped kernel is verified");
    for (const Attempt& attempt : shipped_for(run.ledger(), result)) {
      const auto check = [&](const std::optional<Verdict>& verdict, const char* where) {
        if (verdict && verdict->passed()) return;
        verification.faults.push_back(fmt::format("{}: {}{}: {}", result.problem.name, attempt.note, where,
                                                  verdict ? verdict->reason() : "not judged"));
      };
      const std::optional<Verdict> tuned = results.own(attempt);
      check(tuned, "");
      const std::optional<Verdict> held_out = results.held_out(attempt);
      if (has_job(batch, held_out_job(attempt))) check(held_out, ", on held-out sizes");
      const std::string loss = worst_loss(held_out);
      if (!loss.empty()) {
        verification.faults.push_back(
            fmt::format("{}: {}, on held-out sizes: {}", result.problem.name, attempt.note, loss));
      }
      verification.csv += fmt::format("{},{},{},{},{}\n", csv_cell(result.artifact()), csv_cell(attempt.note),
                                      attempt.language, figures_of(tuned), figures_of(held_out, !loss.empty()));
    }
  }
  return verification;
}

}  // namespace wd::forge
