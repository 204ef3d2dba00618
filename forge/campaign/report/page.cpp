// Fills page.mustache, which escapes every string.
#include <kainjow/mustache.hpp>

#include <algorithm>
#include <cmath>
#include <map>
#include <span>

#include "base/error.h"
#include "forge/campaign/report/plot.h"
#include "forge/campaign/report/report.h"
#include "forge/campaign/report/terminal.h"
#include "forge/campaign/resources.h"

namespace wd::forge {
namespace {

constexpr int kWidePlot = 1080;
constexpr int kNarrowPlot = 510;
constexpr std::size_t kListedEvents = 60;

using Data = kainjow::mustache::data;

Data object(const Fields& fields) {
  Data data;
  for (const auto& [name, text] : fields) data.set(name, text);
  return data;
}

template <class Items, class Convert>
Data list(const Items& items, const Convert& convert) {
  Data data(Data::type::list);
  for (const auto& item : items) data.push_back(convert(item));
  return data;
}

Data drawing(const Plot& plot) {
  Data data = object(plot.frame);
  data.set("levels", list(plot.levels, object));
  data.set("ticks", list(plot.ticks, object));
  data.set("dots", list(plot.dots, object));
  return data;
}

std::string fixed(double value, int digits) { return fmt::format("{:.{}f}", value, digits); }

std::string style_of(double speedup) {
  if (is_faster(speedup)) return "gain";
  return speedup < 1 ? "loss" : "";
}

// Plots hold each problem's baseline at its time beside the winner, so that they show the kernels and not its noise.
double plotted_speedup(const Attempt& attempt, const Attempt& winner) {
  if (attempt.latency_ms <= 0 || winner.id == 0) return attempt.speedup;
  return winner.speedup * winner.latency_ms / attempt.latency_ms;
}

// The geometric mean after each new best.
Data overall_progress(Ledger& ledger, const Summary& summary) {
  std::map<Id, const Attempt*> winners;  // by track
  for (const ProblemResult& result : summary.results) {
    for (const Track& track : result.tracks) winners[track.id] = &result.best;
  }
  std::map<Id, double> leads;  // by winner
  std::vector<Mark> steps = {{0, 1}};
  double logs = 0;
  for (const Attempt& attempt : ledger.attempts_in(stage::kBest)) {
    const Attempt& winner = *winners.at(attempt.track);
    const double speedup = plotted_speedup(attempt, winner);
    double& lead = leads[winner.id];
    if (speedup <= lead) continue;
    logs += std::log(speedup / (lead > 0 ? lead : 1));
    lead = speedup;
    steps.push_back({static_cast<double>(attempt.id), std::exp(logs / summary.totals.problems)});
  }
  const double last = std::max(steps.back().x, static_cast<double>(summary.run.spent.attempts));
  return drawing(progress_plot(steps, {}, last, kWidePlot));
}

Data worker_row(const Summary& summary, const WorkerRecord& worker) {
  const auto wins =
      std::ranges::count_if(summary.results, [&](const auto& one) { return one.best.worker == worker.name; });
  return object({{"name", worker.name},
                 {"attempts", std::to_string(worker.attempts)},
                 {"wins", std::to_string(wins)},
                 {"tokens", std::to_string(worker.tokens)},
                 {"fault", worker.fault}});
}

Data problem_progress(Ledger& ledger, const ProblemResult& result) {
  std::map<Id, Attempt> attempts;
  for (const Track& track : result.tracks) {
    for (const Attempt& attempt : ledger.attempts_of(track.id)) attempts[attempt.id] = attempt;
  }
  std::vector<Mark> steps;
  std::vector<Mark> dots;
  double best_ms = HUGE_VAL;
  for (const auto& [id, attempt] : attempts) {
    if (attempt.status.empty() || attempt.stage == stage::kLost) continue;
    dots.push_back({static_cast<double>(dots.size() + 1), plotted_speedup(attempt, result.best)});
    if (attempt.stage != stage::kBest || attempt.latency_ms >= best_ms) continue;
    best_ms = attempt.latency_ms;
    steps.push_back(dots.back());
  }
  return dots.empty() ? Data(false)
                      : drawing(progress_plot(steps, dots, static_cast<double>(dots.size()), kNarrowPlot));
}

Data workload_row(const Trace& trace) {
  const Performance& figures = trace.performance.value();
  return object({{"axes", trace.axes.empty() ? trace.workload_uuid : trace.axes},
                 {"time", fixed(1000 * figures.latency_ms, 1)},
                 {"baseline", fixed(1000 * figures.baseline_latency_ms, 1)},
                 {"against", describe_baseline(figures)},
                 {"bound", fixed(1000 * figures.sol_latency_ms, 1)},
                 {"speedup", fixed(figures.speedup, 2) + "×"},
                 {"style", style_of(figures.speedup)}});
}

std::string describe_track(Ledger& ledger, const Track& track) {
  std::string text = track.language.empty() ? "" : track.language + ": ";
  text += track.reason.empty() ? track.state : track.state + " (" + track.reason + ")";
  if (track.best == 0) return text;
  const Attempt best = ledger.attempt(track.best);
  return text +
         fmt::format(" · {:.2f}× by {}{}{}", best.speedup, best.worker, best.note.empty() ? "" : ": ", best.note);
}

Data track_section(Ledger& ledger, const Track& track) {
  const std::vector<Event> events = ledger.events_of(track.id);
  const std::span listed = std::span(events).last(std::min(events.size(), kListedEvents));
  Data data = object({{"standing", describe_track(ledger, track)},
                      {"in_language", track.language.empty() ? "" : " in " + track.language},
                      {"listed", std::to_string(listed.size())},
                      {"logged", std::to_string(events.size())}});
  data.set("events", list(listed, [](const Event& event) {
             return object({{"time", describe_time(event.seconds)},
                            {"kind", event.kind},
                            {"worker", event.worker},
                            {"reason", event.reason}});
           }));
  return data;
}

Data winner_section(Run& run, Id attempt) {
  Data data;
  data.set("workloads", list(run.ledger().last_verdict(attempt).value().traces, workload_row));
  data.set("sources", list(run.solution_of(attempt).sources, [](const Source& source) {
             return object({{"path", source.path}, {"content", source.content}});
           }));
  return data;
}

Data problem_section(Run& run, const ProblemResult& result) {
  const Attempt& best = result.best;
  int attempts = 0;
  for (const Track& track : result.tracks) attempts += track.attempts;
  Data data = object({{"id", std::to_string(result.problem.id)},
                      {"name", result.problem.name},
                      {"speedup", result.solved() ? fixed(best.speedup, 2) + "×" : "unsolved"},
                      {"style", style_of(best.speedup)},
                      {"against", result.solved() ? baselines_of(run.ledger(), best.id) : ""},
                      {"sol", fixed(best.sol_score, 3)},
                      {"sol_percent", fixed(100 * best.sol_score, 0)},
                      {"attempts", std::to_string(attempts)},
                      {"language", best.language},
                      {"worker", best.worker}});
  data.set("tracks", list(result.tracks, [&](const Track& track) { return track_section(run.ledger(), track); }));
  data.set("progress", problem_progress(run.ledger(), result));
  data.set("winner", result.solved() ? winner_section(run, best.id) : Data(false));
  return data;
}

}  // namespace

std::string report_page(Run& run, const Summary& summary) {
  const Totals& totals = summary.totals;
  Data data = object({{"css", std::string(resource("style.css"))},
                      {"hardware", summary.run.hardware.empty() ? "Nothing timed yet" : summary.run.hardware},
                      {"spending", describe_spending(summary.run)},
                      {"mean_speedup", fixed(totals.speedup, 2)},
                      {"faster", std::to_string(totals.faster)},
                      {"median_sol", fixed(totals.median_sol, 3)},
                      {"solved", std::to_string(totals.solved)},
                      {"total", std::to_string(totals.problems)}});
  data.set("plot", kainjow::mustache::partial([] { return std::string(resource("plot.mustache")); }));
  data.set("cautions",
           list(cautions_about(run.ledger(), summary), [](const std::string& text) { return Data("caution", text); }));
  data.set("overall", overall_progress(run.ledger(), summary));
  data.set("workers", list(summary.workers, [&](const WorkerRecord& worker) { return worker_row(summary, worker); }));
  data.set("problems",
           list(summary.results, [&](const ProblemResult& result) { return problem_section(run, result); }));
  return kainjow::mustache::mustache(std::string(resource("page.mustache"))).render(data);
}

}  // namespace wd::forge
