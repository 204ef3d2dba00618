// A run's whole state, in SQLite. Each call is one transaction, so threads and processes can share a ledger, and a
// kill at any moment leaves it consistent. It is the judge's queue too: an attempt is stored before it is judged.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "forge/campaign/ledger/database.h"
#include "forge/campaign/ledger/records.h"
#include "forge/judge/verdict.h"

namespace wd::forge {

struct Enrolment {
  Terms terms;
  std::string hardware;  // empty: as before, or that of the first passing verdict
  std::vector<ProblemRecord> problems;
  std::vector<std::string> languages;  // none: one track for each problem, in any language
  std::vector<std::string> teams;
  bool has_planning_agent = false;  // if not, an earlier one's directives lapse
};

struct TurnRequest {
  std::string worker;
  std::string team;
  int allowance = 0;
  Id track = 0;                      // the worker's own choice; 0 leaves it to the planner
  std::map<Id, double> shares = {};  // by track, of its model's time; 1 for any other track
};

struct Admission {
  Id attempt = 0;       // 0 if refused
  bool repeat = false;  // the same candidate was submitted before, as `attempt`
  std::string refusal;
};

class Ledger {
 public:
  static constexpr int kSchemaVersion = 2;
  static constexpr int kMaxReopenings = 3;
  static constexpr int kMaxTries = 3;
  static constexpr const char* kInMemory = ":memory:";

  // Creates the file if it is missing. One of version 1 is used as it is, until enrol() upgrades it.
  explicit Ledger(const fs::path& file);

  void require_whole() { database_.require_whole(); }

  // Makes several reads see one state.
  void snapshot(const std::function<void()>& reads) { database_.reading(reads); }

  // The run: ledger.cpp.
  void enrol(const Enrolment& enrolment);
  RunRecord run();
  void add_seconds(double seconds);
  void add_tokens(const std::string& worker, std::int64_t tokens);
  std::vector<ProblemRecord> problems();
  ProblemRecord problem(Id id);
  std::vector<Track> tracks();
  Track track(Id id);
  Id log(std::string_view kind, Id track, const std::string& worker, const std::string& reason);
  std::vector<Event> events_after(Id event);
  std::vector<Event> events_of(Id track);
  Id last_event();

  // Turns: turns.cpp. begin_turn gives nothing if a budget is spent or no track is open to the team.
  std::optional<WorkerRecord> begin_turn(const TurnRequest& request);
  // A turn that was `fruitless` counts against the team's patience.
  void end_turn(const std::string& worker, bool fruitless = false);
  void record_fault(const std::string& worker, const std::string& fault);
  // A reply or a turn that brought no new candidate. It was paid for, so it counts as an attempt.
  void record_miss(const std::string& worker, const std::string& cause);
  // The team has nothing to offer on the track, until another finds a new best or the run starts again.
  void decline(Id track, const std::string& team, const std::string& reason);
  std::optional<WorkerRecord> worker(const std::string& name);
  std::vector<WorkerRecord> workers();

  // A planning agent: directives.cpp. decide throws wd::Error, saying why, if the decision cannot be followed.
  void decide(const Decision& decision);
  Directive directive(Id track);
  std::int64_t outcomes();  // how many attempts and fruitless turns have ended

  // Attempts: attempts.cpp. submit reads `track`, `worker`, `team`, `digest`, `language`, `note`, `family`, `point`.
  Admission submit(const Attempt& draft, const std::string& solution_json);
  // These three do nothing, and the last two return false, unless `job` is still in the same round and try.
  void mark_exported(const Attempt& job);
  bool record_verdict(const Attempt& job, const Verdict& verdict);
  bool record_loss(const Attempt& job, const std::string& cause);
  // Takes back an attempt that waits for its first verdict from an offline host. It then costs nothing.
  void withdraw(Id id, const std::string& worker_name);
  // Fails an attempt for what its own workloads do not show, whatever their verdict.
  void disqualify(Id id, const std::string& status, const std::string& reason);
  Attempt attempt(Id id);
  // The attempt to build on: one that beat the best and waits to be measured again, else the best, else 0.
  Id leader_of(Id track);
  std::vector<Attempt> attempts_of(Id track);
  bool has_failures(Id track);
  // Those that may once have been the best of a problem, present or not.
  std::vector<Attempt> former_bests();
  // Second measurements come first.
  std::vector<Attempt> attempts_in(std::string_view stage, int limit = -1);
  std::string solution_json(Id attempt);
  std::optional<Verdict> last_verdict(Id attempt);
  bool any_verdict_in(std::string_view sandbox);
  // For `warpforge next`: a worker's attempts with news, until each is marked as told.
  std::vector<Attempt> inbox(const std::string& worker);
  void mark_told(const Attempt& told);

 private:
  int version() { return database_.value<int>("PRAGMA user_version"); }
  void enrol_problem(const ProblemRecord& problem, const std::vector<std::string>& languages);
  void set_state(const Track& track, std::string_view state, const std::string& reason);
  void review(Id track);
  std::vector<Standing> standings(const TurnRequest& request);
  Effort effort(Id track, const std::string& team);
  void store(Id track, const std::string& team, const Effort& effort);
  std::map<Id, Directive> directives();
  void store(Id track, const Directive& directive);

  std::string refusal_for(const std::string& worker);
  bool awaits(const Attempt& job);
  void store(const Attempt& attempt);
  void retry(Attempt attempt, const std::string& cause);
  void settle(Attempt attempt, std::string_view outcome, double gain = 0);
  // The attempt cannot be judged, which blocks its track.
  void give_up(const Attempt& attempt);
  void refund(const Attempt& attempt);
  void apply(Attempt attempt, const Verdict& verdict);
  void promote_contender(Id track);
  void doubt_scores();
  void measure_again(const Track& doubted, const std::string& why);
  void unsettle(const Attempt& attempt);

  Database database_;
};

}  // namespace wd::forge
