#include "forge/campaign/report/report.h"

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

}  // namespace

std::string csv_cell(std::string text) {
  const std::string_view bare = trim(text);
  if (!bare.empty() && contains("=+-@", bare.substr(0, 1))) text.insert(0, "'");
  if (text.find_first_of(",;\"\r\n\t") == std::string::npos) return text;
  return '"' + replace_all(text, "\"", "\"\"") + '"';
}

fs::path write_report(Run& run) {
  fs::path page = run.folder() / "report.html";
  run.ledger().snapshot([&] {
    const Summary summary = summarise(run.ledger());
    std::string workloads =
        "artifact_id,subset,workload_uuid,baseline_latency_ms,sol_latency_ms,selected_lang,selected_latency_ms,"
        "selected_SOL,selected_speedup\n";
    std::string problems = "artifact_id,subset,num_workloads,selected_lang,selected_SOL,selected_speedup\n";
    fs::remove_all(run.folder() / "best");
    for (const ProblemResult& result : summary.results) {
      workloads += workload_rows(run.ledger(), result);
      problems += problem_row(result);
      if (result.solved()) write_solution(run.solution_of(result.best.id), run.folder() / "best" / result.problem.name);
    }
    write_file(run.folder() / "combined_metrics.csv", workloads);
    write_file(run.folder() / "problem_level_metrics.csv", problems);
    write_file(page, report_page(run, summary));
  });
  return page;
}

}  // namespace wd::forge
