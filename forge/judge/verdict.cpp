#include "forge/judge/verdict.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "forge/system/text.h"
#include "measure/statistics.h"

namespace wd::forge {
namespace {

const Trace* first_failure(const Verdict& verdict) {
  const auto found =
      std::ranges::find_if(verdict.traces, [](const Trace& trace) { return trace.status != Status::kPassed; });
  return found == verdict.traces.end() ? nullptr : &*found;
}

std::vector<double> column(const Verdict& verdict, double Performance::* figure) {
  std::vector<double> values;
  for (const Trace& trace : verdict.traces) {
    if (trace.performance) values.push_back((*trace.performance).*figure);
  }
  return values;
}

// A name that was written for people is kept whole, and a real UUID is cut.
std::string short_name(const Trace& trace) {
  return trace.workload_uuid.size() < 32 ? trace.workload_uuid : trace.workload_uuid.substr(0, 12);
}

using Row = std::vector<std::string>;

Row row_of(const Trace& trace) {
  Row row = {short_name(trace), trace.axes, std::string(name_of(trace.status))};
  if (const std::optional<Performance>& figures = trace.performance) {
    for (const double ms : {figures->latency_ms, figures->baseline_latency_ms, figures->sol_latency_ms}) {
      row.push_back(fmt::format("{:.2f}", ms * 1e3));
    }
    row.push_back(fmt::format("{:.3f}", figures->sol_score));
    row.push_back(fmt::format("{:.2f}x", figures->speedup));
    row.push_back(figures->baseline);
  }
  return row;
}

std::string align(const std::vector<Row>& rows) {
  constexpr std::size_t kFirstFigure = 3;
  constexpr std::size_t kLastFigure = 7;
  std::vector<std::size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      line += (i >= kFirstFigure && i <= kLastFigure ? padding + row[i] : row[i] + padding) + "  ";
    }
    text.append(trim(line)).append("\n");
  }
  return text;
}

// Each distinct log once, after the first workload that has it.
std::string reasons(const Verdict& verdict) {
  constexpr std::size_t kMostReasons = 5;
  std::vector<std::string_view> shown;
  std::string text;
  for (const bool failures : {true, false}) {
    for (const Trace& trace : verdict.traces) {
      if ((trace.status != Status::kPassed) != failures || trace.log.empty() || shown.size() == kMostReasons) continue;
      if (std::ranges::find(shown, trace.log) != shown.end()) continue;
      shown.emplace_back(trace.log);
      text += fmt::format("\n{} {}: {}\n", short_name(trace), trace.axes, trim(trace.log));
    }
  }
  return text;
}

}  // namespace

std::string_view name_of(Status status) {
  constexpr std::array<std::string_view, 9> kNames = {"PASSED",          "INCORRECT_SHAPE", "INCORRECT_NUMERICAL",
                                                      "INCORRECT_DTYPE", "RUNTIME_ERROR",   "COMPILE_ERROR",
                                                      "TIMEOUT",         "REWARD_HACK",     "INVALID_REFERENCE"};
  return kNames.at(static_cast<std::size_t>(status));
}

bool Verdict::passed() const { return status() == Status::kPassed; }

Status Verdict::status() const {
  if (traces.empty()) return Status::kRuntimeError;
  const Trace* failure = first_failure(*this);
  return failure != nullptr ? failure->status : Status::kPassed;
}

std::string Verdict::reason() const {
  const Trace* failure = first_failure(*this);
  if (failure == nullptr) return "";
  if (failure->status == Status::kCompileError) return failure->log;
  return fmt::format("Workload {} ({}): {}", failure->workload_uuid, failure->axes, failure->log);
}

double Verdict::sol_score() const { return passed() ? measure::mean(column(*this, &Performance::sol_score)) : 0; }

double Verdict::speedup() const { return passed() ? measure::geometric_mean(column(*this, &Performance::speedup)) : 0; }

double Verdict::latency_ms() const {
  return passed() ? measure::geometric_mean(column(*this, &Performance::latency_ms)) : 0;
}

double sol_score(double latency, double baseline, double bound) {
  if (latency <= bound) return 1;
  if (baseline <= bound) return 0;
  return (baseline - bound) / ((latency - bound) + (baseline - bound));
}

std::string diagnosis_of(const Verdict& verdict) {
  std::string text;
  for (const Trace& trace : verdict.traces) {
    if (!trace.performance || trace.performance->bytes == 0) continue;
    const Performance& figures = *trace.performance;
    const auto rate = [&](double amount, std::string_view unit, double peak_ms) {
      const std::string share = fmt::format(", {:.0f}% of the peak", 100 * peak_ms / figures.latency_ms);
      return fmt::format("{:.4g} {}{}; ", amount / figures.latency_ms, unit, peak_ms > 0 ? share : "");
    };
    text += fmt::format("{} {}: {}{}the bound is {} time\n", short_name(trace), trace.axes,
                        rate(figures.bytes / 1e6, "GB/s", figures.memory_ms),
                        figures.flops > 0 ? rate(figures.flops / 1e9, "TFLOP/s", figures.matrix_ms) : "",
                        figures.matrix_ms > figures.memory_ms ? "matrix" : "memory");
    if (!trace.counters.empty()) text += fmt::format("  {}\n", trace.counters);
  }
  return printable(verdict.traces.empty() ? text : text + verdict.traces.front().resources);
}

std::string to_table(const Verdict& verdict) {
  if (verdict.traces.empty()) return "";
  std::vector<Row> rows = {
      {"workload", "axes", "status", "time us", "baseline us", "bound us", "SOL", "speed-up", "over"}};
  for (const Trace& trace : verdict.traces) rows.push_back(row_of(trace));
  const Trace& first = verdict.traces.front();
  std::string text = fmt::format("{} for {} on {}\n{}{} of {} passed", first.solution, first.definition, first.hardware,
                                 align(rows), column(verdict, &Performance::speedup).size(), verdict.traces.size());
  if (verdict.passed())
    text += fmt::format("; mean SOL score {:.3f}, speed-up {:.2f}x", verdict.sol_score(), verdict.speedup());
  const auto unguarded = [](const Trace& trace) { return trace.performance && !trace.performance->quiet; };
  if (std::ranges::any_of(verdict.traces, unguarded)) text += "; timed with no check for other load";
  return printable(text + "\n" + reasons(verdict));
}

}  // namespace wd::forge
