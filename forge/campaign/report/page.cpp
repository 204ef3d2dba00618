// Every string that reaches this page from the ledger goes through escape_html.
#include <algorithm>
#include <cmath>
#include <map>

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

std::string text_cell(const std::string& text) { return "<td>" + escape_html(text) + "</td>"; }
std::string number_cell(const std::string& figure) { return "<td class=\"n\">" + figure + "</td>"; }
std::string micros_cell(double ms) { return number_cell(fmt::format("{:.1f}", 1000 * ms)); }

std::string speedup_cell(double speedup) {
  return fmt::format(R"(<td class="n {}">{:.2f}×</td>)", speedup > 1 ? "gain" : "loss", speedup);
}

// A heading that starts with '>' is a number's, and stands to the right.
std::string table(std::initializer_list<std::string_view> headings, const std::string& rows) {
  std::string html = "<div class=\"scroll\"><table><tr>";
  for (const std::string_view heading : headings) {
    html +=
        heading.starts_with('>') ? fmt::format("<th class=\"n\"{}</th>", heading) : fmt::format("<th>{}</th>", heading);
  }
  return html + "</tr>\n" + rows + "</table></div>\n";
}

std::string folded(const std::string& title, const std::string& html) {
  return fmt::format("<details><summary>{}</summary>{}</details>\n", escape_html(title), html);
}

std::string headline(const Summary& summary) {
  const Totals& totals = summary.totals;
  return fmt::format(
      "<h1>warpforge report</h1><p class=\"dim\">{} · {}</p>\n<div class=\"totals\">"
      "<div><b>{:.2f}×</b>geometric mean speed-up</div><div><b>{:.0f}%</b>over the baseline</div>"
      "<div><b>{:.3f}</b>median SOL score</div><div><b>{} of {}</b>problems solved</div></div>\n"
      "<p class=\"dim\">A SOL score is 0.5 at the baseline and 1 at the hardware's bound. An unsolved problem counts "
      "as "
      "1× with a score of 0. Each figure is from its kernel's second measurement.</p>\n",
      escape_html(summary.run.hardware.empty() ? "Nothing timed yet" : summary.run.hardware),
      escape_html(describe_spending(summary.run)), totals.speedup, 100 * totals.share_over_baseline, totals.median_sol,
      totals.solved, totals.problems);
}

// Plots hold each problem's baseline at its time beside the winner, so that they show the kernels and not its noise.
double plotted_speedup(const Attempt& attempt, const Attempt& winner) {
  if (attempt.latency_ms <= 0 || winner.id == 0) return attempt.speedup;
  return winner.speedup * winner.latency_ms / attempt.latency_ms;
}

// The geometric mean after each new best.
std::string overall_progress(Ledger& ledger, const Summary& summary) {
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
  return "<h2>Geometric mean as the run went on</h2>\n" + progress_plot(steps, {}, last, kWidePlot);
}

std::string problem_table(const Summary& summary) {
  std::string rows;
  for (const ProblemResult& result : summary.results) {
    int attempts = 0;
    for (const Track& track : result.tracks) attempts += track.attempts;
    const Attempt& best = result.best;
    rows += fmt::format("<tr><td><a href=\"#p{}\">{}</a></td>", result.problem.id, escape_html(result.problem.name));
    rows += result.solved() ? speedup_cell(best.speedup) : R"(<td class="n loss">unsolved</td>)";
    rows += number_cell(fmt::format(R"({:.3f}<span class="bar"><i style="width:{:.0f}%"></i></span>)", best.sol_score,
                                    100 * best.sol_score));
    rows += number_cell(std::to_string(attempts)) + text_cell(best.language) + text_cell(best.worker) + "</tr>\n";
  }
  return "<h2>Problems</h2>\n" +
         table({"problem", ">speed-up", ">SOL score", ">attempts", "language", "found by"}, rows);
}

std::string worker_table(const Summary& summary) {
  std::string rows;
  for (const WorkerRecord& worker : summary.workers) {
    const auto wins =
        std::ranges::count_if(summary.results, [&](const auto& one) { return one.best.worker == worker.name; });
    rows += "<tr>" + text_cell(worker.name) + number_cell(std::to_string(worker.attempts)) +
            number_cell(std::to_string(wins)) + number_cell(std::to_string(worker.tokens)) + text_cell(worker.fault) +
            "</tr>\n";
  }
  return "<h2>Workers</h2>\n" + table({"worker", ">attempts", ">winning kernels", ">tokens", "last fault"}, rows);
}

std::string problem_progress(Ledger& ledger, const ProblemResult& result) {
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
  return dots.empty() ? "" : progress_plot(steps, dots, static_cast<double>(dots.size()), kNarrowPlot);
}

std::string workload_table(const Verdict& verdict) {
  std::string rows;
  for (const Trace& trace : verdict.traces) {
    const Performance& figures = trace.performance.value();
    rows += "<tr>" + text_cell(trace.axes.empty() ? trace.workload_uuid : trace.axes) +
            micros_cell(figures.latency_ms) + micros_cell(figures.baseline_latency_ms) +
            micros_cell(figures.sol_latency_ms) + speedup_cell(figures.speedup) + "</tr>\n";
  }
  return table({"workload", ">time µs", ">baseline µs", ">bound µs", ">speed-up"}, rows);
}

std::string history(Ledger& ledger, const Track& track) {
  const std::vector<Event> events = ledger.events_of(track.id);
  const std::size_t listed = std::min(events.size(), kListedEvents);
  std::string rows;
  for (std::size_t i = events.size() - listed; i < events.size(); ++i) {
    rows += "<tr>" + number_cell(describe_time(events[i].seconds)) + text_cell(events[i].kind) +
            text_cell(events[i].worker) + text_cell(events[i].reason) + "</tr>\n";
  }
  return folded(fmt::format("Decisions and results{}: the last {} of {}",
                            track.language.empty() ? "" : " in " + track.language, listed, events.size()),
                table({">time", "event", "worker", "reason"}, rows));
}

std::string describe_track(Ledger& ledger, const Track& track) {
  std::string text = track.language.empty() ? "" : track.language + ": ";
  text += track.reason.empty() ? track.state : track.state + " (" + track.reason + ")";
  if (track.best == 0) return text;
  const Attempt best = ledger.attempt(track.best);
  return text +
         fmt::format(" · {:.2f}× by {}{}{}", best.speedup, best.worker, best.note.empty() ? "" : ": ", best.note);
}

std::string problem_section(Run& run, const ProblemResult& result) {
  Ledger& ledger = run.ledger();
  std::string html =
      fmt::format("<section id=\"p{}\"><h3>{}</h3>\n", result.problem.id, escape_html(result.problem.name));
  for (const Track& track : result.tracks)
    html += "<p class=\"dim\">" + escape_html(describe_track(ledger, track)) + "</p>\n";
  html += "<div class=\"pair\">" + problem_progress(ledger, result);
  if (result.solved()) html += workload_table(ledger.last_verdict(result.best.id).value());
  html += "</div>\n";
  if (result.solved()) {
    for (const Source& source : run.solution_of(result.best.id).sources) {
      html += folded("Source: " + source.path, "<pre>" + escape_html(source.content) + "</pre>");
    }
  }
  for (const Track& track : result.tracks) html += history(ledger, track);
  return html + "</section>\n";
}

}  // namespace

std::string report_page(Run& run, const Summary& summary) {
  std::string html = fmt::format(R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>warpforge report</title><style>{}</style></head><body>
)",
                                 resource("style.css"));
  html += headline(summary) + overall_progress(run.ledger(), summary) + problem_table(summary) + worker_table(summary);
  html +=
      "<h2>Each problem</h2><p class=\"dim\">Blue dots passed, red dots failed, and the line is the best that held "
      "when measured again.</p>\n";
  for (const ProblemResult& result : summary.results) html += problem_section(run, result);
  return html + "</body></html>\n";
}

}  // namespace wd::forge
