// An attempt's way from its submission to its outcome: records.h draws it.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "forge/campaign/ledger/ledger.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::size_t kMaxReasonBytes = 4000;  // the whole of it stays in the verdict

std::vector<Attempt> select_attempts(Database& database, const char* clause, Database::Parameters parameters) {
  std::vector<Attempt> attempts;
  const std::string sql =
      "SELECT id, track, worker, team, digest, language, note, family, point, stage, round, tries, status, reason, "
      "latency_ms, speedup, sol_score FROM attempts ";
  database.reading([&] {
    database.query(sql + clause, parameters, [&](Row row) {
      Attempt& one = attempts.emplace_back();
      row.read(one.id, one.track, one.worker, one.team, one.digest, one.language, one.note, one.family, one.point,
               one.stage, one.round, one.tries, one.status, one.reason, one.latency_ms, one.speedup, one.sol_score);
    });
  });
  return attempts;
}

// The geometric mean of the bound over the time.
double efficiency_of(const Verdict& verdict) {
  double logs = 0;
  for (const Trace& trace : verdict.traces) {
    if (!trace.performance || trace.performance->sol_latency_ms <= 0) return 0;
    logs += std::log(trace.performance->sol_latency_ms / trace.performance->latency_ms);
  }
  return std::exp(logs / static_cast<double>(verdict.traces.size()));
}

// Empty if the verdict says nothing about a device.
std::string hardware_of(const Verdict& verdict) {
  return verdict.status() == Status::kCompileError ? "" : verdict.traces.at(0).hardware;
}

}  // namespace

Admission Ledger::submit(const Attempt& draft, const std::string& solution_json) {
  Admission admission;
  database_.writing([&] {
    admission.attempt = database_.value<Id>(
        "SELECT id FROM attempts WHERE track = ? AND digest = ? AND stage != 'lost'", {draft.track, draft.digest});
    admission.repeat = admission.attempt != 0;
    if (!admission.repeat) admission.refusal = refusal_for(draft.worker);
    if (admission.repeat || !admission.refusal.empty()) return;
    database_.query(
        "INSERT INTO attempts (track, worker, team, digest, language, note, family, point) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        {draft.track, draft.worker, draft.team, draft.digest, draft.language, draft.note, draft.family, draft.point});
    admission.attempt = database_.last_id();
    database_.query("INSERT INTO sources VALUES (?, ?)", {admission.attempt, solution_json});
    database_.query("UPDATE run SET attempts = attempts + 1");
    database_.query("UPDATE tracks SET attempts = attempts + 1 WHERE id = ?", {draft.track});
    database_.query(
        "INSERT INTO workers (name, team, attempts) VALUES (?, ?, 1) "
        "ON CONFLICT DO UPDATE SET attempts = attempts + 1, used = used + 1, fault = ''",
        {draft.worker, draft.team});
    Effort record = effort(draft.track, draft.team);
    ++record.pending;
    store(draft.track, draft.team, record);
  });
  return admission;
}

std::string Ledger::refusal_for(const std::string& worker_name) {
  RunRecord record = run();
  record.spent.tokens = 0;  // a reply that is paid for is worth judging
  const std::optional<WorkerRecord> turn = worker(worker_name);
  if (turn && turn->allowance > 0 && turn->used >= turn->allowance) {
    return fmt::format("this turn's {} attempts are spent", turn->allowance);
  }
  return record.exhausted();
}

bool Ledger::awaits(const Attempt& job) {
  return database_.value<bool>(
      "SELECT 1 FROM attempts WHERE id = ? AND round = ? AND tries = ? AND stage IN ('queued', 'exported')",
      {job.id, job.round, job.tries});
}

void Ledger::mark_exported(const Attempt& job) {
  database_.writing([&] {
    if (awaits(job)) database_.query("UPDATE attempts SET stage = 'exported' WHERE id = ?", {job.id});
  });
}

bool Ledger::record_verdict(const Attempt& job, const Verdict& verdict) {
  bool fresh = false;
  database_.writing([&] {
    fresh = awaits(job);
    if (!fresh) return;
    const std::size_t workloads = problem(track(job.track).problem).workloads.size();
    require(!verdict.traces.empty() && (!verdict.passed() || verdict.traces.size() == workloads),
            "the verdict on attempt {} covers {} of its problem's {} workloads", job.id, verdict.traces.size(),
            workloads);
    const std::string hardware = hardware_of(verdict);
    database_.query("INSERT INTO verdicts (attempt, round, tries, hardware, traces) VALUES (?, ?, ?, ?, ?)",
                    {job.id, job.round, job.tries, hardware, to_jsonl(verdict)});
    if (verdict.passed()) database_.query("UPDATE run SET hardware = ? WHERE hardware = ''", {hardware});
    const std::string counted = run().hardware;
    if (hardware.empty() || counted.empty() || hardware == counted) {
      apply(attempt(job.id), verdict);
    } else {
      retry(attempt(job.id), fmt::format("it ran on {}, and only times from {} count in this run", hardware, counted));
    }
    promote_contender(job.track);
  });
  return fresh;
}

bool Ledger::record_loss(const Attempt& job, const std::string& cause) {
  bool fresh = false;
  database_.writing([&] {
    fresh = awaits(job);
    if (!fresh) return;
    retry(attempt(job.id), cause);
    promote_contender(job.track);
  });
  return fresh;
}

void Ledger::withdraw(Id id, const std::string& worker_name) {
  database_.writing([&] {
    Attempt unwanted = attempt(id);
    require(unwanted.worker == worker_name, "attempt {} is {}'s, and only its own worker may withdraw it", id,
            unwanted.worker);
    require(unwanted.stage == stage::kExported && unwanted.round == 1,
            "attempt {} does not wait for its first verdict from an offline host: {}", id, unwanted.summary());
    unwanted.reason = "withdrawn";
    settle(std::move(unwanted), stage::kLost);
  });
}

void Ledger::disqualify(Id id, const std::string& status, const std::string& reason) {
  database_.writing([&] {
    Attempt unfit = attempt(id);
    if (unfit.stage == stage::kFailed || unfit.stage == stage::kLost) return;
    if (unfit.settled()) unsettle(unfit);
    unfit.status = status;
    unfit.reason = reason;
    unfit.latency_ms = unfit.speedup = unfit.sol_score = 0;
    const Track before = track(unfit.track);
    settle(std::move(unfit), stage::kFailed);
    if (before.best == id) measure_again(before, "its best no longer counts, so the others are measured again");
    promote_contender(before.id);
  });
}

void Ledger::apply(Attempt attempt, const Verdict& verdict) {
  attempt.status = name_of(verdict.status());
  attempt.reason = shorten(verdict.reason(), kMaxReasonBytes);
  attempt.latency_ms = verdict.latency_ms();
  attempt.speedup = verdict.speedup();
  attempt.sol_score = verdict.sol_score();
  const Track before = track(attempt.track);
  if (verdict.status() == Status::kInvalidReference) {
    give_up(attempt);
    return;
  }
  if (before.state == track_state::kBlocked && verdict.passed()) set_state(before, track_state::kOpen, "");
  if (!verdict.passed()) {
    settle(std::move(attempt), stage::kFailed);
  } else if (attempt.round == 1) {
    attempt.stage = stage::kContender;
    store(attempt);
  } else if (!beats(attempt.latency_ms, before.latency_ms, run().terms.policy)) {
    settle(std::move(attempt), stage::kSlower);
  } else {
    // The second measurement is the one that counts: the first was chosen for being fast, so it flatters.
    database_.query("UPDATE tracks SET best = ?, latency_ms = ?, efficiency = ? WHERE id = ?",
                    {attempt.id, attempt.latency_ms, efficiency_of(verdict), attempt.track});
    database_.query("UPDATE efforts SET since_gain = 0, declined = '' WHERE track = ? AND team != ?",
                    {attempt.track, attempt.team});
    if (Directive ordered = directive(attempt.track); std::exchange(ordered.reopenings, 0) > 0)
      store(attempt.track, ordered);
    const double gain = gain_of(attempt.latency_ms, before.latency_ms, before.efficiency);
    settle(std::move(attempt), stage::kBest, gain);
  }
}

// Only the fastest contender is measured again. The others wait, in case it does not hold.
void Ledger::promote_contender(Id track_id) {
  const Policy policy = run().terms.policy;
  const double best_ms = track(track_id).latency_ms;
  bool measuring = database_.value<bool>(
      "SELECT 1 FROM attempts WHERE stage IN ('queued', 'exported') AND track = ? AND round >= 2", {track_id});
  for (Attempt& contender :
       select_attempts(database_, "WHERE stage = 'contender' AND track = ? ORDER BY latency_ms", {track_id})) {
    if (!beats(contender.latency_ms, best_ms, policy)) {
      settle(std::move(contender), stage::kSlower);
    } else if (!std::exchange(measuring, true)) {
      contender.stage = stage::kQueued;
      ++contender.round;
      contender.tries = 0;
      store(contender);
    }
  }
}

// A time under its bound shows that the time or the bound was wrong: under load, say. Every other score of the run
// that was taken with no check for load is then in doubt too. A score that holds in round 3 stays.
void Ledger::doubt_scores() {
  constexpr int kLastRound = 3;
  const auto is_under_bound = [](const Trace& trace) {
    return trace.performance->latency_ms < trace.performance->sol_latency_ms;
  };
  std::vector<Track> doubted;
  bool any_under_bound = false;
  for (const Track& one : tracks()) {
    if (one.best == 0 || one.state == track_state::kBlocked || attempt(one.best).round >= kLastRound) continue;
    const std::vector<Trace> traces = last_verdict(one.best).value().traces;
    const bool under_bound = one.efficiency > 1 || std::ranges::any_of(traces, is_under_bound);
    if (under_bound || !traces.front().performance->quiet) doubted.push_back(one);
    any_under_bound = any_under_bound || under_bound;
  }
  if (!any_under_bound) return;
  for (const Track& one : doubted)
    measure_again(one, "the run holds a score under its bound, so this one is measured again");
}

// Every kernel that passed is a contender again, since it may have lost to a wrong time.
void Ledger::measure_again(const Track& doubted, const std::string& why) {
  log(event_kind::kDoubt, doubted.id, "", why);
  database_.query("UPDATE tracks SET best = 0, latency_ms = 0, efficiency = 0 WHERE id = ?", {doubted.id});
  database_.query("UPDATE efforts SET since_gain = 0 WHERE track = ?", {doubted.id});
  for (Attempt& passed : select_attempts(database_, "WHERE stage IN ('best', 'slower') AND track = ?", {doubted.id})) {
    passed.stage = stage::kContender;
    store(passed);
    unsettle(passed);
  }
  promote_contender(doubted.id);
  review(doubted.id);
}

void Ledger::unsettle(const Attempt& attempt) {
  Effort record = effort(attempt.track, attempt.team);
  ++record.pending;
  --record.judged;
  store(attempt.track, attempt.team, record);
}

void Ledger::retry(Attempt attempt, const std::string& cause) {
  attempt.reason = shorten(cause, kMaxReasonBytes);
  if (++attempt.tries >= kMaxTries) {
    give_up(attempt);
    return;
  }
  attempt.stage = stage::kQueued;
  store(attempt);
  log(event_kind::kRetry, attempt.track, attempt.worker, fmt::format("attempt {}: {}", attempt.id, attempt.reason));
}

void Ledger::settle(Attempt attempt, std::string_view outcome, double gain) {
  attempt.stage = outcome;
  store(attempt);
  log(event_kind::kResult, attempt.track, attempt.worker, fmt::format("attempt {}: {}", attempt.id, attempt.summary()));
  Effort record = effort(attempt.track, attempt.team);
  --record.pending;
  store(attempt.track, attempt.team, outcome == stage::kLost ? record : after_attempt(record, gain));
  if (outcome == stage::kLost) refund(attempt);
  review(attempt.track);
}

void Ledger::give_up(const Attempt& attempt) {
  set_state(track(attempt.track), track_state::kBlocked, attempt.reason);
  settle(attempt, stage::kLost);
}

void Ledger::refund(const Attempt& attempt) {
  database_.query("UPDATE run SET attempts = attempts - 1");
  database_.query("UPDATE tracks SET attempts = attempts - 1 WHERE id = ?", {attempt.track});
  database_.query("UPDATE workers SET attempts = attempts - 1 WHERE name = ?", {attempt.worker});
}

void Ledger::store(const Attempt& attempt) {
  database_.query(
      "UPDATE attempts SET stage = ?, round = ?, tries = ?, status = ?, reason = ?, latency_ms = ?, speedup = ?, "
      "sol_score = ? WHERE id = ?",
      {attempt.stage, attempt.round, attempt.tries, attempt.status, attempt.reason, attempt.latency_ms, attempt.speedup,
       attempt.sol_score, attempt.id});
  database_.query("INSERT OR IGNORE INTO inbox VALUES (?, ?)", {attempt.worker, attempt.id});
}

Attempt Ledger::attempt(Id id) {
  std::vector<Attempt> found = select_attempts(database_, "WHERE id = ?", {id});
  require(!found.empty(), "this run has no attempt {}", id);
  return std::move(found.front());
}

Id Ledger::leader_of(Id track_id) {
  const std::vector<Attempt> unconfirmed =
      select_attempts(database_, "WHERE stage IN ('queued', 'exported') AND track = ? AND round >= 2", {track_id});
  return unconfirmed.empty() ? track(track_id).best : unconfirmed.front().id;
}

std::vector<Attempt> Ledger::attempts_of(Id track_id) {
  return select_attempts(database_, "WHERE track = ? ORDER BY id", {track_id});
}

bool Ledger::has_failures(Id track_id) {
  return !select_attempts(database_, "WHERE stage = 'failed' AND track = ? LIMIT 1", {track_id}).empty();
}

std::vector<Attempt> Ledger::former_bests() { return select_attempts(database_, "WHERE round >= 2", {}); }

std::vector<Attempt> Ledger::attempts_in(std::string_view in_stage, int limit) {
  return select_attempts(database_,
                         "WHERE stage = ? AND (SELECT present FROM tracks t JOIN problems p ON p.id = problem "
                         "WHERE t.id = track) ORDER BY round DESC, id LIMIT ?",
                         {in_stage, limit});
}

std::string Ledger::solution_json(Id attempt_id) {
  std::string json;
  database_.reading(
      [&] { json = database_.value<std::string>("SELECT solution FROM sources WHERE attempt = ?", {attempt_id}); });
  return json;
}

std::optional<Verdict> Ledger::last_verdict(Id attempt_id) {
  std::string traces;
  database_.reading([&] {
    traces = database_.value<std::string>(
        "SELECT traces FROM verdicts WHERE attempt = ? ORDER BY round DESC, tries DESC LIMIT 1", {attempt_id});
  });
  if (traces.empty()) return std::nullopt;
  return parse_verdict(traces, fmt::format("the ledger's verdict on attempt {}", attempt_id));
}

bool Ledger::any_verdict_in(std::string_view sandbox) {
  const std::string member = fmt::format(R"("sandbox":"{}")", sandbox);
  bool found = false;
  database_.reading(
      [&] { found = database_.value<bool>("SELECT 1 FROM verdicts WHERE instr(traces, ?) LIMIT 1", {member}); });
  return found;
}

std::vector<Attempt> Ledger::inbox(const std::string& worker_name) {
  return select_attempts(database_, "WHERE id IN (SELECT attempt FROM inbox WHERE worker = ?) ORDER BY id",
                         {worker_name});
}

void Ledger::mark_told(const Attempt& told) {
  database_.writing([&] {
    if (attempt(told.id).summary() != told.summary()) return;  // there is more news already
    database_.query("DELETE FROM inbox WHERE worker = ? AND attempt = ?", {told.worker, told.id});
  });
}

}  // namespace wd::forge
