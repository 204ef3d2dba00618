#include "forge/campaign/report/report.h"

#include <algorithm>

#include "base/error.h"
#include "forge/campaign/workers/briefing.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

std::string names_of(const ProblemResult& result) {
  return csv_cell(result.artifact()) + "," + csv_cell(result.problem.subset);
}

std::string workload_rows(Ledger& ledger, const ProblemResult& result) {
  std::string rows;
  if (!result.solved()) {
    for (const std::string& uuid : result.problem.workloads)
      rows += fmt::format("{},{},,,,,0,\n", names_of(result), csv_cell(uuid));
    return rows;
  }
  const Verdict verdict = ledger.last_verdict(result.best.id).value();
  for (const Trace& trace : verdict.traces) {
    const Performance& figures = trace.performance.value();
    rows += fmt::format("{},{},{:.6g},{:.6g},{},{:.6g},{:.6g},{:.6g}\n", names_of(result),
                        csv_cell(trace.workload_uuid), figures.baseline_latency_ms, figures.sol_latency_ms,
                        csv_cell(result.best.language), figures.latency_ms, figures.sol_score, figures.speedup);
  }
  return rows;
}

std::string problem_row(const ProblemResult& result) {
  return fmt::format("{},{},{},{:.6g},{}\n", names_of(result), result.problem.workloads.size(),
                     csv_cell(result.best.language), result.best.sol_score,
                     result.solved() ? fmt::format("{:.6g}", result.best.speedup) : "");
}

Files best_files(Run& run, const Attempt& attempt) {
  Files files;
  const fs::path folder = fs::path("best") / run.ledger().track(attempt.track).name;
  for (auto& [path, content] : files_of(run.solution_of(attempt.id))) files[folder / path] = std::move(content);
  return files;
}

// For a folder with no list of the report's files: a kernel that was once the best, or a table or page that opens as
// the new one does.
bool looks_like_ours(Run& run, const Files& files, const fs::path& path) {
  if (fs::file_size(run.folder() / path) > kMaxTextBytes) return false;
  const std::string content = read_file(run.folder() / path);
  if (!path.has_parent_path()) {
    const std::string& fresh = files.at(path);
    return content.starts_with(fresh.substr(0, fresh.find(path.extension() == ".html" ? "</title>" : "\n")));
  }
  return std::ranges::any_of(run.ledger().former_bests(), [&](const Attempt& attempt) {
    if (!path.native().starts_with("best/" + run.ledger().track(attempt.track).name + "/")) return false;
    const Files former = best_files(run, attempt);
    return former.contains(path) && former.at(path) == content;
  });
}

}  // namespace

std::string csv_cell(std::string text) {
  const std::string_view bare = trim(text);
  if (!bare.empty() && contains("=+-@", bare.substr(0, 1))) text.insert(0, "'");
  if (text.find_first_of(",;\"\r\n\t") == std::string::npos) return text;
  return '"' + replace_all(text, "\"", "\"\"") + '"';
}

fs::path write_report(Run& run, Files files) {
  run.ledger().require_whole();
  run.ledger().snapshot([&] {
    const Summary summary = summarise(run.ledger());
    std::string workloads =
        "artifact_id,subset,workload_uuid,baseline_latency_ms,sol_latency_ms,selected_lang,selected_latency_ms,"
        "selected_SOL,selected_speedup\n";
    std::string problems = "artifact_id,subset,num_workloads,selected_lang,selected_SOL,selected_speedup\n";
    for (const ProblemResult& result : summary.results) {
      workloads += workload_rows(run.ledger(), result);
      problems += problem_row(result);
      if (result.solved()) files.merge(best_files(run, result.best));
    }
    files["combined_metrics.csv"] = workloads;
    files["problem_level_metrics.csv"] = problems;
    files["report.html"] = report_page(run, summary);
  });
  publish(run.folder(), files, [&](const fs::path& path) { return looks_like_ours(run, files, path); });
  return run.folder() / "report.html";
}

}  // namespace wd::forge
