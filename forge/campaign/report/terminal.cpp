#include "forge/campaign/report/terminal.h"

#include <nlohmann/json.hpp>

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "forge/campaign/executors/offline.h"
#include "forge/problem/json.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr const char* kEraseLine = "\r\x1b[K";

std::string one_line(const std::string& text) { return printable(replace_all(std::string(trim(text)), "\n", " ")); }

std::string of_limit(std::int64_t limit) { return limit > 0 ? fmt::format(" of {}", limit) : ""; }

std::string track_rows(Ledger& ledger, const Summary& summary) {
  std::vector<Track> tracks;
  for (const ProblemResult& result : summary.results)
    tracks.insert(tracks.end(), result.tracks.begin(), result.tracks.end());
  std::size_t width = std::string_view("problem").size();
  for (const Track& track : tracks) width = std::max(width, track.label().size());
  std::map<Id, std::string> baselines;
  std::size_t baseline_width = std::string_view("over").size();
  for (const Track& track : tracks) {
    if (track.best != 0) baselines[track.id] = one_line(baselines_of(ledger, track.best));
    baseline_width = std::max(baseline_width, baselines[track.id].size());
  }
  const auto row = [&](const std::string& name, auto attempts, auto time, auto speedup, const std::string& baseline,
                       auto score, const std::string& state) {
    return fmt::format("{:{}}  {:>8}  {:>9}  {:>8}  {:{}}  {:>5}  {}\n", one_line(name), width, attempts, time, speedup,
                       baseline, baseline_width, score, one_line(state));
  };
  std::string text = row("problem", "attempts", "time us", "speed-up", "over", "SOL", "state");
  for (const Track& track : tracks) {
    const std::string state = track.reason.empty() ? track.state : track.state + ": " + track.reason;
    if (track.best == 0) {
      text += row(track.label(), track.attempts, "-", "-", "-", "-", state);
      continue;
    }
    const Attempt best = ledger.attempt(track.best);
    text +=
        row(track.label(), track.attempts, fmt::format("{:.1f}", 1000 * best.latency_ms),
            fmt::format("{:.2f}x", best.speedup), baselines[track.id], fmt::format("{:.3f}", best.sol_score), state);
  }
  return text;
}

std::string worker_rows(Ledger& ledger, const Summary& summary) {
  std::string text;
  for (const WorkerRecord& worker : summary.workers) {
    std::string line = fmt::format("{}: {} attempts", worker.name, worker.attempts);
    if (worker.tokens > 0) line += fmt::format(", {} tokens", worker.tokens);
    if (worker.track != 0) line += ", on " + ledger.track(worker.track).label();
    if (!worker.fault.empty()) line += ", " + worker.fault;
    text += one_line(line) + "\n";
  }
  return text;
}

Json track_json(Ledger& ledger, const Track& track) {
  const Attempt best = track.best != 0 ? ledger.attempt(track.best) : Attempt{};
  return {{"problem", track.name},      {"language", track.language},    {"state", track.state},
          {"reason", track.reason},     {"attempts", track.attempts},    {"best_attempt", best.id},
          {"found_by", best.worker},    {"latency_ms", best.latency_ms}, {"speedup", best.speedup},
          {"sol_score", best.sol_score}};
}

std::size_t columns_of(std::FILE* terminal) {
  winsize size = {};
  return ioctl(fileno(terminal), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

std::string describe_time(double seconds) {
  const auto whole = static_cast<std::int64_t>(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string describe_spending(const RunRecord& run) {
  const Amounts& budget = run.terms.budget;
  std::string text = fmt::format("{}{} attempts in {}", run.spent.attempts, of_limit(budget.attempts),
                                 describe_time(run.spent.seconds));
  if (budget.seconds > 0) text += " of " + describe_time(budget.seconds);
  if (run.spent.tokens > 0 || budget.tokens > 0)
    text += fmt::format(", {}{} tokens", run.spent.tokens, of_limit(budget.tokens));
  return text;
}

std::string describe_totals(const Totals& totals) {
  return fmt::format(
      "{0} of {1} solved, {2} of {1} faster than the baseline, geometric mean speed-up {3:.2f}x, "
      "median speed-of-light (SOL) score {4:.3f}",
      totals.solved, totals.problems, totals.faster, totals.speedup, totals.median_sol);
}

std::string describe_event(Ledger& ledger, const Event& event) {
  std::vector<std::string> parts = {fmt::format("{:>5}", describe_time(event.seconds))};
  if (event.track != 0) parts.push_back(ledger.track(event.track).label());
  if (!event.worker.empty()) parts.push_back(event.worker);
  parts.push_back(event.kind == event_kind::kResult ? event.reason : event.kind + ": " + event.reason);
  return printable(replace_all(join(parts, "  "), "\n", " ")) + "\n";
}

std::string status_table(Ledger& ledger, const Summary& summary) {
  const std::size_t pending = awaiting_verdicts(ledger).size();
  return fmt::format("{}\n{}{}{}{}\n{}\n", track_rows(ledger, summary), worker_rows(ledger, summary),
                     describe_spending(summary.run),
                     summary.run.hardware.empty() ? "" : " on " + one_line(summary.run.hardware),
                     pending > 0 ? fmt::format("; {} pending", pending) : "", describe_totals(summary.totals));
}

std::string status_json(Ledger& ledger, const Summary& summary, bool live) {
  const Amounts& spent = summary.run.spent;
  const Totals& totals = summary.totals;
  Json status = {{"version", 1},
                 {"running", live},
                 {"hardware", summary.run.hardware},
                 {"attempts", spent.attempts},
                 {"pending", awaiting_verdicts(ledger).size()},
                 {"seconds", spent.seconds},
                 {"tokens", spent.tokens},
                 {"problems", totals.problems},
                 {"solved", totals.solved},
                 {"geomean_speedup", totals.speedup},
                 {"share_over_baseline", static_cast<double>(totals.faster) / std::max(1, totals.problems)},
                 {"median_sol", totals.median_sol},
                 {"tracks", Json::array()}};
  for (const ProblemResult& result : summary.results) {
    for (const Track& track : result.tracks) status["tracks"].push_back(track_json(ledger, track));
  }
  return dump(status) + "\n";
}

Progress::Progress(Ledger& ledger, std::FILE* out)
    : ledger_(ledger),
      out_(out),
      on_terminal_(isatty(fileno(out)) != 0 && variable("TERM") != "dumb"),
      printed_(ledger.last_event()) {}

void Progress::print_events() {
  if (on_terminal_) std::fputs(kEraseLine, out_);
  for (const Event& event : ledger_.events_after(printed_)) {
    printed_ = event.id;
    if (event.kind == event_kind::kAssign) continue;
    std::fputs(describe_event(ledger_, event).c_str(), out_);
    totals_.clear();
  }
}

void Progress::update() {
  print_events();
  if (on_terminal_) {
    if (totals_.empty()) totals_ = describe_totals(summarise(ledger_).totals);
    const std::string line = describe_spending(ledger_.run()) + "; " + totals_;
    std::fputs(line.substr(0, columns_of(out_) - 1).c_str(), out_);
  }
  std::fflush(out_);
}

void Progress::finish() {
  print_events();
  std::fflush(out_);
}

}  // namespace wd::forge
