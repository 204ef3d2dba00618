#include "forge/campaign/ledger/ledger.h"

#include <unistd.h>

#include <chrono>

#include "base/error.h"
#include "forge/campaign/resources.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

std::string new_run_id() {
  const auto now = std::chrono::system_clock::now().time_since_epoch().count();
  return sha256(fmt::format("{} {}", now, getpid())).substr(0, 8);
}

std::vector<ProblemRecord> select_problems(Database& database, const char* clause, Database::Parameters parameters) {
  std::vector<ProblemRecord> problems;
  const std::string sql = "SELECT id, name, digest, subset, directory, workloads FROM problems ";
  database.reading([&] {
    database.query(sql + clause, parameters, [&](Row row) {
      ProblemRecord& problem = problems.emplace_back();
      std::string workloads;
      row.read(problem.id, problem.name, problem.digest, problem.subset, problem.directory, workloads);
      if (!workloads.empty()) problem.workloads = split(workloads, '\n');
    });
  });
  return problems;
}

std::vector<Track> select_tracks(Database& database, const char* clause, Database::Parameters parameters) {
  std::vector<Track> tracks;
  const std::string sql =
      "SELECT t.id, problem, name, language, wanted, state, reason, attempts, best, latency_ms, efficiency "
      "FROM tracks t JOIN problems p ON p.id = problem ";
  database.reading([&] {
    database.query(sql + clause, parameters, [&](Row row) {
      Track& track = tracks.emplace_back();
      row.read(track.id, track.problem, track.name, track.language, track.wanted, track.state, track.reason,
               track.attempts, track.best, track.latency_ms, track.efficiency);
    });
  });
  return tracks;
}

std::vector<Event> select_events(Database& database, const char* clause, Database::Parameters parameters) {
  std::vector<Event> events;
  const std::string sql = "SELECT id, seconds, kind, track, worker, reason FROM events ";
  database.reading([&] {
    database.query(sql + clause, parameters, [&](Row row) {
      Event& event = events.emplace_back();
      row.read(event.id, event.seconds, event.kind, event.track, event.worker, event.reason);
    });
  });
  return events;
}

void install_schema(Database& database) {
  database.writing([&] {
    database.run_script(fmt::format("{}{}", resource("schema.sql"), resource("upgrade_to_2.sql")).c_str());
    database.query("INSERT INTO run (id) VALUES (?)", {new_run_id()});
  });
}

// Made aside, so that a ledger with no tables is always a damaged one.
fs::path created_if_missing(const fs::path& file) {
  if (file == Ledger::kInMemory || fs::exists(file)) return file;
  const TempDir aside(fs::absolute(file).parent_path());
  const fs::path fresh = aside.path() / file.filename();
  {
    Database database(fresh);
    install_schema(database);
  }
  std::error_code error;
  fs::create_hard_link(fresh, file, error);  // which, unlike a rename, yields to another process's
  if (!fs::exists(file)) fs::rename(fresh, file);
  return file;
}

}  // namespace

Ledger::Ledger(const fs::path& file) : database_(created_if_missing(file)) {
  if (file == kInMemory) install_schema(database_);
  int found = 0;
  database_.reading([&] { found = version(); });
  if (found <= 0)
    fail(ErrorKind::kBadFile, "{}: the ledger is empty or damaged; restore it from a copy", file.string());
  if (found > kSchemaVersion) {
    fail(ErrorKind::kBadFile, "{}: the ledger has schema version {}, and this warpforge reads up to version {}",
         file.string(), found, kSchemaVersion);
  }
}

void Ledger::enrol(const Enrolment& enrolment) {
  require_whole();
  database_.writing([&] {
    if (version() == 1) database_.run_script(std::string(resource("upgrade_to_2.sql")).c_str());
    if (!enrolment.has_planning_agent && !directives().empty()) {
      database_.query("DELETE FROM directives");
      log(event_kind::kPlan, 0, "", "the config has no planning agent now, so its decisions lapse");
    }
    if (!enrolment.hardware.empty()) {
      require(
          run().hardware == enrolment.hardware || !database_.value<bool>("SELECT max(latency_ms) > 0 FROM attempts"),
          "this run's times are from {}, and cannot be compared with any from {}: use another run folder",
          run().hardware, enrolment.hardware);
      database_.query("UPDATE run SET hardware = ?", {enrolment.hardware});
    }
    const auto& [config, config_file, budget, policy] = enrolment.terms;
    database_.query(
        "UPDATE run SET config = ?, config_file = ?, max_attempts = ?, max_seconds = ?, max_tokens = ?, "
        "near_bound = ?, patience = ?, min_gain = ?, min_attempts = ?, max_pending = ?",
        {config, config_file, budget.attempts, budget.seconds, budget.tokens, policy.near_bound, policy.patience,
         policy.min_gain, policy.min_attempts, policy.max_pending});
    // What stopped a worker or the judge may since have been mended, and the executor may be another.
    database_.run_script(
        "DELETE FROM teams; UPDATE problems SET present = 0; UPDATE efforts SET declined = '';"
        "UPDATE tracks SET wanted = 0, state = iif(state IN ('blocked', 'unsolved'), 'open', state);"
        "UPDATE workers SET track = 0, fault = '' WHERE team != 'manual';"
        "UPDATE attempts SET stage = 'queued' WHERE stage = 'exported'");
    for (const std::string& team : enrolment.teams) database_.query("INSERT OR IGNORE INTO teams VALUES (?)", {team});
    for (const ProblemRecord& problem : enrolment.problems) {
      enrol_problem(problem, enrolment.languages.empty() ? std::vector<std::string>{""} : enrolment.languages);
    }
    database_.query("UPDATE workers SET track = 0 WHERE track IN (SELECT id FROM tracks WHERE NOT wanted)");
    doubt_scores();
  });
}

void Ledger::enrol_problem(const ProblemRecord& problem, const std::vector<std::string>& languages) {
  const bool changed = !problem.digest.empty() &&
                       database_.value<bool>("SELECT min(digest != ?) FROM problems WHERE name = ? AND digest != ''",
                                             {problem.digest, problem.name});
  const Id id = database_.value<Id>(
      "INSERT INTO problems (name, digest, subset, directory, workloads) VALUES (?1, ?2, ?3, ?4, ?5) "
      "ON CONFLICT DO UPDATE SET subset = ?3, directory = ?4, present = 1 RETURNING id",
      {problem.name, problem.digest, problem.subset, problem.directory, join(problem.workloads, "\n")});
  for (const std::string& language : languages) {
    const Id track_id = database_.value<Id>(
        "INSERT INTO tracks (problem, language) VALUES (?, ?) ON CONFLICT DO UPDATE SET wanted = 1 RETURNING id",
        {id, language});
    if (changed) log(event_kind::kChange, track_id, "", "the problem's files have changed, so it starts afresh");
    if (!problem.fault.empty()) set_state(track(track_id), track_state::kBlocked, problem.fault);
    review(track_id);
  }
}

RunRecord Ledger::run() {
  RunRecord run;
  const auto read = [&](Row row) {
    auto& [config, config_file, budget, policy] = run.terms;
    row.read(run.id, run.hardware, run.spent.attempts, run.spent.seconds, run.spent.tokens, config, config_file,
             budget.attempts, budget.seconds, budget.tokens, policy.near_bound, policy.patience, policy.min_gain,
             policy.min_attempts, policy.max_pending);
  };
  database_.reading([&] {
    database_.query(
        "SELECT id, hardware, attempts, seconds, tokens, config, config_file, max_attempts, max_seconds, max_tokens, "
        "near_bound, patience, min_gain, min_attempts, max_pending FROM run",
        {}, read);
  });
  return run;
}

void Ledger::add_seconds(double seconds) {
  database_.writing([&] { database_.query("UPDATE run SET seconds = seconds + ?", {seconds}); });
}

void Ledger::add_tokens(const std::string& worker, std::int64_t tokens) {
  database_.writing([&] {
    database_.query("UPDATE run SET tokens = tokens + ?", {tokens});
    database_.query("UPDATE workers SET tokens = tokens + ? WHERE name = ?", {tokens, worker});
  });
}

std::vector<ProblemRecord> Ledger::problems() { return select_problems(database_, "WHERE present ORDER BY name", {}); }

ProblemRecord Ledger::problem(Id id) { return select_problems(database_, "WHERE id = ?", {id}).at(0); }

std::vector<Track> Ledger::tracks() {
  return select_tracks(database_, "WHERE present AND (wanted OR attempts > 0) ORDER BY name, language", {});
}

Track Ledger::track(Id id) { return select_tracks(database_, "WHERE t.id = ?", {id}).at(0); }

Id Ledger::log(std::string_view kind, Id track, const std::string& worker, const std::string& reason) {
  Id id = 0;
  database_.writing([&] {
    database_.query("INSERT INTO events (seconds, kind, track, worker, reason) SELECT seconds, ?, ?, ?, ? FROM run",
                    {kind, track, worker, reason});
    id = database_.last_id();
  });
  return id;
}

std::vector<Event> Ledger::events_after(Id event) {
  return select_events(database_, "WHERE id > ? ORDER BY id", {event});
}

std::vector<Event> Ledger::events_of(Id track) {
  return select_events(database_, "WHERE track = ? ORDER BY id", {track});
}

Id Ledger::last_event() {
  Id id = 0;
  database_.reading([&] { id = database_.value<Id>("SELECT max(id) FROM events"); });
  return id;
}

}  // namespace wd::forge
