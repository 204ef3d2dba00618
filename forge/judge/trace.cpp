// SOL-ExecBench's trace format. Our additions are all under "warpforge", a key that its reader ignores.
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "forge/judge/verdict.h"
#include "forge/problem/json.h"

namespace wd::forge {
namespace {

constexpr int kVersion = 1;

struct Figure {
  const char* key;
  double Performance::* member;
};

constexpr std::array<Figure, 6> kFigures = {{
    {"baseline_latency_ms", &Performance::baseline_latency_ms},
    {"sol_latency_ms", &Performance::sol_latency_ms},
    {"sol_score", &Performance::sol_score},
    {"speedup", &Performance::speedup},
    {"spread", &Performance::spread},
    {"wall_ms", &Performance::wall_ms},
}};

// Version 1 was released without these.
constexpr std::array<Figure, 4> kOptionalFigures = {{
    {"bytes", &Performance::bytes},
    {"flops", &Performance::flops},
    {"memory_ms", &Performance::memory_ms},
    {"matrix_ms", &Performance::matrix_ms},
}};

void write_performance(const Performance& performance, Json& standard, Json& ours) {
  standard["latency_ms"] = performance.latency_ms;
  standard["reference_latency_ms"] = performance.reference_latency_ms;
  standard["speedup_factor"] =
      performance.latency_ms > 0 ? performance.reference_latency_ms / performance.latency_ms : 0;
  for (const Figure& figure : kFigures) ours[figure.key] = performance.*figure.member;
  for (const Figure& figure : kOptionalFigures) ours[figure.key] = performance.*figure.member;
  ours["calls"] = performance.calls;
  ours["quiet"] = performance.quiet;
  ours["baseline"] = performance.baseline;
  ours["timer"] = performance.timer;
  ours["kernels"] = performance.kernels;
}

Performance read_performance(const Field& standard, const Field& ours) {
  Performance performance;
  performance.latency_ms = standard["latency_ms"].number();
  performance.reference_latency_ms = standard["reference_latency_ms"].number();
  for (const Figure& figure : kFigures) performance.*figure.member = ours[figure.key].number();
  for (const Figure& figure : kOptionalFigures) performance.*figure.member = ours[figure.key].number_or(0);
  performance.calls = static_cast<int>(ours["calls"].count());
  performance.quiet = ours["quiet"].boolean_or(false);
  performance.baseline = ours["baseline"].text();
  performance.timer = ours["timer"].text();
  performance.kernels = ours["kernels"].texts();
  return performance;
}

Status read_status(const Field& field) {
  for (int i = 0; i <= static_cast<int>(Status::kInvalidReference); ++i) {
    if (name_of(static_cast<Status>(i)) == field.text()) return static_cast<Status>(i);
  }
  field.reject("no such status");
}

Trace read_trace(const Field& root) {
  const Field evaluation = root["evaluation"];
  const Field ours = root["warpforge"];
  if (ours["version"].count() != kVersion) ours["version"].reject("only version 1 is known");
  Trace trace;
  trace.definition = root["definition"].text();
  trace.solution = root["solution"].text();
  trace.workload_uuid = root["workload"]["uuid"].text();
  trace.workload_json = root["workload"].json();
  trace.status = read_status(evaluation["status"]);
  trace.log = evaluation["log"].text();
  if (const Field errors = evaluation["correctness"]) {
    trace.correctness = {errors["max_relative_error"].number_or(0), errors["max_absolute_error"].number_or(0),
                         errors["has_nan"].boolean_or(false), errors["has_inf"].boolean_or(false),
                         ours["relative_l2_error"].number_or(0)};
  }
  if (trace.status == Status::kPassed) trace.performance = read_performance(evaluation["performance"], ours);
  trace.hardware = evaluation["environment"]["hardware"].text();
  for (const Field& lib : evaluation["environment"]["libs"].members()) trace.libs[lib.key()] = lib.text();
  trace.timestamp = evaluation["timestamp"].text();
  trace.axes = ours["axes"].text();
  trace.resources = ours["resources"].text_or("");
  trace.counters = ours["counters"].text_or("");
  trace.sandbox = ours["sandbox"].text();
  trace.clock_mhz = static_cast<int>(ours["clock_mhz"].count());
  trace.seconds = ours["seconds"].number();
  return trace;
}

}  // namespace

std::string to_json(const Trace& trace) {
  Json evaluation = {
      {"status", name_of(trace.status)}, {"log", trace.log}, {"correctness", nullptr}, {"performance", nullptr}};
  Json ours = {{"version", kVersion}, {"axes", trace.axes}};
  if (const std::optional<Correctness>& errors = trace.correctness) {
    evaluation["correctness"] = {{"max_relative_error", errors->max_relative_error},
                                 {"max_absolute_error", errors->max_absolute_error},
                                 {"has_nan", errors->has_nan},
                                 {"has_inf", errors->has_inf}};
    ours["relative_l2_error"] = errors->relative_l2_error;
  }
  if (trace.performance) write_performance(*trace.performance, evaluation["performance"], ours);
  evaluation["environment"] = {{"hardware", trace.hardware}, {"libs", trace.libs}};
  evaluation["timestamp"] = trace.timestamp;
  if (!trace.resources.empty()) ours["resources"] = trace.resources;
  if (!trace.counters.empty()) ours["counters"] = trace.counters;
  ours["sandbox"] = trace.sandbox;
  ours["clock_mhz"] = trace.clock_mhz;
  ours["seconds"] = trace.seconds;
  const Json workload =
      trace.workload_json.empty() ? Json{{"uuid", trace.workload_uuid}} : Json::parse(trace.workload_json);
  return dump({{"definition", trace.definition},
               {"solution", trace.solution},
               {"workload", workload},
               {"evaluation", evaluation},
               {"warpforge", ours}});
}

std::string to_jsonl(const Verdict& verdict) {
  std::string lines;
  for (const Trace& trace : verdict.traces) lines += to_json(trace) + "\n";
  return lines;
}

Verdict parse_verdict(const std::string& jsonl, const std::string& origin) {
  Verdict verdict;
  for (const Field& line : Field::parse_lines(jsonl, origin)) verdict.traces.push_back(read_trace(line));
  if (verdict.traces.empty()) fail(ErrorKind::kBadFile, "{}: there are no traces", origin);
  return verdict;
}

}  // namespace wd::forge
