// The planner's decisions, read from the ledger and written back to it.
#include <algorithm>
#include <ctime>

#include "base/error.h"
#include "forge/campaign/ledger/ledger.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

// A worker started by hand may never come back. After this long it no longer keeps others off its track.
constexpr std::int64_t kLeaseSeconds = 3600;

std::int64_t now() { return std::time(nullptr); }

void read_effort(Row& row, Effort& effort) {
  row.read(effort.judged, effort.pending, effort.since_gain, effort.recent_gain);
}

std::vector<WorkerRecord> select_workers(Database& database, const char* clause, Database::Parameters parameters) {
  std::vector<WorkerRecord> workers;
  const std::string sql =
      "SELECT name, team, w.track, decision, allowance, used, attempts, tokens, fault, reason "
      "FROM workers w LEFT JOIN events e ON e.id = decision ";
  database.reading([&] {
    database.query(sql + clause, parameters, [&](Row row) {
      WorkerRecord& worker = workers.emplace_back();
      row.read(worker.name, worker.team, worker.track, worker.decision, worker.allowance, worker.used, worker.attempts,
               worker.tokens, worker.fault, worker.reason);
    });
  });
  return workers;
}

}  // namespace

std::optional<WorkerRecord> Ledger::begin_turn(const TurnRequest& request) {
  std::optional<WorkerRecord> turn;
  database_.writing([&] {
    end_turn(request.worker);
    const RunRecord record = run();
    if (!record.exhausted().empty()) return;
    const std::optional<Choice> choice = request.track != 0 ? Choice{request.track, "the worker asked for it"}
                                                            : choose(standings(request), record.terms.policy);
    if (!choice) return;
    const Id decision = log(event_kind::kAssign, choice->track, request.worker, choice->reason);
    database_.query(
        "INSERT INTO workers (name, team, track, decision, allowance, expires) VALUES (?1, ?2, ?3, ?4, ?5, ?6) "
        "ON CONFLICT DO UPDATE SET team = ?2, track = ?3, decision = ?4, allowance = ?5, expires = ?6, used = 0",
        {request.worker, request.team, choice->track, decision, request.allowance, now() + kLeaseSeconds});
    turn = worker(request.worker);
  });
  return turn;
}

std::vector<Standing> Ledger::standings(const TurnRequest& request) {
  const std::string& team = request.team;
  std::vector<Standing> standings;
  database_.query(
      "SELECT id, best, efficiency, (SELECT count(*) FROM workers w WHERE w.track = t.id AND expires > ?), "
      "judged, pending, since_gain, recent_gain "
      "FROM tracks t LEFT JOIN efforts e ON e.track = id AND team = ? "
      "WHERE wanted AND state != 'blocked' AND ifnull(declined, '') = '' ORDER BY id",
      {now(), team}, [&](Row row) {
        Standing& standing = standings.emplace_back();
        row.read(standing.track, standing.solved, standing.efficiency, standing.active);
        read_effort(row, standing.effort);
        if (request.shares.contains(standing.track)) standing.share = request.shares.at(standing.track);
      });
  const std::map<Id, Directive> ordered = directives();
  for (Standing& standing : standings) {
    const auto found = ordered.find(standing.track);
    if (found == ordered.end()) continue;
    standing.priority = found->second.priority;
    standing.accepted = found->second.closes(standing.solved);
    standing.reopened = found->second.reopenings > 0;
  }
  // A contender has its time, and waits only for a faster one's second measurement. Offline, that takes a whole trip.
  database_.query("SELECT track FROM attempts WHERE stage = 'contender' AND team = ?", {team}, [&](Row row) {
    Id track_id = 0;
    row.read(track_id);
    const auto standing = std::ranges::find(standings, track_id, &Standing::track);
    if (standing == standings.end()) return;
    --standing->effort.pending;
    ++standing->effort.judged;
    ++standing->effort.since_gain;
  });
  return standings;
}

void Ledger::end_turn(const std::string& worker_name, bool fruitless) {
  database_.writing([&] {
    const std::optional<WorkerRecord> turn = worker(worker_name);
    if (!turn || turn->track == 0) return;
    database_.query("UPDATE workers SET track = 0 WHERE name = ?", {worker_name});
    if (!fruitless) return;
    store(turn->track, turn->team, after_attempt(effort(turn->track, turn->team), 0));
    review(turn->track);
  });
}

void Ledger::record_fault(const std::string& worker_name, const std::string& fault) {
  database_.writing([&] {
    log(event_kind::kFault, worker(worker_name).value_or(WorkerRecord{}).track, worker_name, fault);
    database_.query("UPDATE workers SET fault = ?, track = 0 WHERE name = ?", {fault, worker_name});
  });
}

void Ledger::record_miss(const std::string& worker_name, const std::string& cause) {
  database_.writing([&] {
    const WorkerRecord turn = worker(worker_name).value();
    log(event_kind::kMiss, turn.track, worker_name, cause);
    database_.query("UPDATE run SET attempts = attempts + 1");
    database_.query("UPDATE workers SET attempts = attempts + 1, used = used + 1, fault = ? WHERE name = ?",
                    {cause, worker_name});
    store(turn.track, turn.team, after_attempt(effort(turn.track, turn.team), 0));
    review(turn.track);
  });
}

void Ledger::decline(Id track_id, const std::string& team, const std::string& reason) {
  database_.writing([&] {
    database_.query(
        "INSERT INTO efforts (track, team, declined) VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET declined = ?3",
        {track_id, team, reason});
    log(event_kind::kDecline, track_id, team, reason);
    review(track_id);
  });
}

Effort Ledger::effort(Id track_id, const std::string& team) {
  Effort effort;
  database_.query("SELECT judged, pending, since_gain, recent_gain FROM efforts WHERE track = ? AND team = ?",
                  {track_id, team}, [&](Row row) { read_effort(row, effort); });
  return effort;
}

void Ledger::store(Id track_id, const std::string& team, const Effort& effort) {
  database_.query(
      "INSERT INTO efforts (track, team, judged, pending, since_gain, recent_gain) VALUES (?1, ?2, ?3, ?4, ?5, ?6) "
      "ON CONFLICT DO UPDATE SET judged = ?3, pending = ?4, since_gain = ?5, recent_gain = ?6",
      {track_id, team, effort.judged, effort.pending, effort.since_gain, effort.recent_gain});
}

void Ledger::set_state(const Track& track, std::string_view state, const std::string& reason) {
  database_.query("UPDATE tracks SET state = ?, reason = ? WHERE id = ?", {state, reason, track.id});
  if (state != track.state) log(state, track.id, "", reason.empty() ? "there is more to try" : reason);
}

// Accepts a track, gives it up, or opens it again.
void Ledger::review(Id track_id) {
  const Track current = track(track_id);
  if (current.state == track_state::kBlocked) return;
  const Policy policy = run().terms.policy;
  const Directive ordered = directive(track_id);
  if (ordered.closes(current.best != 0)) {
    set_state(current, track_state::kAccepted, "the planner: " + ordered.accepted);
    return;
  }
  if (is_near_bound(current.efficiency, policy) && ordered.reopenings == 0) {
    set_state(current, track_state::kAccepted, fmt::format("at {:.0f}% of its bound", 100 * current.efficiency));
    return;
  }
  std::vector<std::string> reasons;
  bool finished = true;
  database_.query(
      "SELECT name, declined, judged, pending, since_gain, recent_gain FROM teams "
      "LEFT JOIN efforts ON team = name AND track = ?",
      {track_id}, [&](Row row) {
        std::string team;
        std::string declined;
        Effort effort;
        row.read(team, declined);
        read_effort(row, effort);
        finished = finished && effort.pending == 0 && (!declined.empty() || has_stalled(effort, policy));
        reasons.push_back(declined.empty() ? fmt::format("{}: no gain in {} attempts", team, effort.since_gain)
                                           : fmt::format("{}: {}", team, declined));
      });
  if (!finished || reasons.empty()) {
    set_state(current, track_state::kOpen, "");
  } else {
    set_state(current, current.best != 0 ? track_state::kAccepted : track_state::kUnsolved, join(reasons, "; "));
  }
}

std::optional<WorkerRecord> Ledger::worker(const std::string& name) {
  std::vector<WorkerRecord> found = select_workers(database_, "WHERE name = ?", {name});
  if (found.empty()) return std::nullopt;
  return std::move(found.front());
}

std::vector<WorkerRecord> Ledger::workers() {
  return select_workers(database_, "ORDER BY team, length(name), name", {});
}

}  // namespace wd::forge
