#include "forge/campaign/manual.h"

#include <algorithm>

#include "base/error.h"
#include "forge/campaign/executors/executor.h"
#include "forge/campaign/executors/offline.h"
#include "forge/campaign/workers/briefing.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

WorkerRecord identify(Run& run, const Visitor& visitor) {
  WorkerRecord guest;
  guest.name = visitor.worker.empty() ? current_environment()["WARPFORGE_WORKER"] : visitor.worker;
  if (guest.name.empty()) guest.name = "guest";
  guest.team = kManualTeam;
  require(is_worker_name(guest.name) && guest.name != kManualTeam, "worker \"{}\": {}", printable(guest.name),
          kWorkerNameRule);
  return run.ledger().worker(guest.name).value_or(guest);
}

// By its whole name, or by its folder's if that is not ambiguous. There is one for each language.
std::vector<Track> tracks_named(Ledger& ledger, const std::string& name) {
  std::vector<Track> tracks = ledger.tracks();
  const bool whole = std::ranges::any_of(tracks, [&](const Track& track) { return track.name == name; });
  std::erase_if(tracks, [&](const Track& track) {
    return !track.wanted || (whole ? track.name != name : !track.name.ends_with("/" + name));
  });
  require(!tracks.empty(), "this run has no problem named \"{}\"; `warpforge status` lists them", printable(name));
  require(tracks.front().problem == tracks.back().problem, "\"{}\" could be {} or {}", name, tracks.front().name,
          tracks.back().name);
  return tracks;
}

Id track_in(const std::vector<Track>& tracks, const std::string& language) {
  std::vector<std::string> held_to;
  for (const Track& track : tracks) {
    if (language.empty() || track.language.empty() || track.language == language) return track.id;
    held_to.push_back(track.language);
  }
  fail(ErrorKind::kInvalidArgument, "this run is held to {}, and not {}", join(held_to, " or "), language);
}

std::string why_no_turn(Run& run) {
  if (std::string spent = run.ledger().run().exhausted(); !spent.empty()) return spent;
  const std::size_t waiting = awaiting_verdicts(run.ledger()).size();
  if (waiting > 0) return fmt::format("{} attempts await their verdicts", waiting);
  return "every problem is near its bound, has stopped improving or is blocked; --problem takes one up anyway";
}

void await_verdict(Run& run, Id attempt, const std::stop_token& stop) {
  const auto at_rest = [&] { return run.is_at_rest(run.ledger().attempt(attempt)); };
  std::optional<Descriptor> lock;
  run.wait_until([&] { return at_rest() || (lock = try_lock(run.judge_lock())).has_value(); }, stop);
  if (lock) {
    ThreadGroup threads(stop);
    serve_queue(run, make_executor(run, threads.token()), threads);
    run.wait_until(at_rest, threads.token());
    threads.finish();
  }
  require(at_rest(), "interrupted; attempt {} stays in the queue", attempt);
}

}  // namespace

Orders next_orders(Run& run, const Visitor& visitor, const std::string& language) {
  Ledger& ledger = run.ledger();
  const WorkerRecord worker = identify(run, visitor);
  require(language.empty() || !visitor.problem.empty(), "--language needs --problem");
  Orders orders;
  orders.news = ledger.inbox(worker.name);
  if (worker.team == kManualTeam) {
    const Id wish = visitor.problem.empty() ? 0 : track_in(tracks_named(ledger, visitor.problem), language);
    orders.turn = ledger.begin_turn({worker.name, worker.team, 0, wish, run.shares()});
    if (!orders.turn) orders.why_none = why_no_turn(run);
  } else if (worker.track != 0) {
    orders.turn = worker;  // the run that started this worker also ends its turn
  } else {
    orders.why_none = fmt::format("{} is one of the run's own workers, and its turn is over", worker.name);
  }
  if (orders.turn) orders.folder = prepare_work_folder(run, *orders.turn);
  return orders;
}

Admission submit_file(Run& run, const Visitor& visitor, const fs::path& file, const std::string& note,
                      const std::stop_token& stop) {
  Ledger& ledger = run.ledger();
  const WorkerRecord worker = identify(run, visitor);
  const bool manual = worker.team == kManualTeam;
  require(manual || visitor.problem.empty(), "{} is one of the run's own workers, and cannot choose its problem",
          worker.name);
  require(worker.track != 0 || !visitor.problem.empty(),
          "{} has no problem in hand: call `warpforge next` first, or pass --problem", worker.name);
  const std::vector<Track> tracks =
      tracks_named(ledger, visitor.problem.empty() ? ledger.track(worker.track).name : visitor.problem);
  Solution solution = load_solution(file, run.problem_of(tracks.front().id).definition);
  const Id track = manual ? track_in(tracks, solution.language()) : worker.track;
  Admission admission = run.submit({track, worker.name, worker.team, std::move(solution), note});
  if (admission.attempt != 0) await_verdict(run, admission.attempt, stop);
  return admission;
}

void withdraw_attempt(Run& run, const Visitor& visitor, Id attempt) {
  run.ledger().withdraw(attempt, identify(run, visitor).name);
}

}  // namespace wd::forge
