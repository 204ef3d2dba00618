#include "forge/campaign/campaign.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>

#include "base/error.h"
#include "forge/campaign/planner/agent.h"
#include "forge/campaign/workers/briefing.h"
#include "forge/campaign/workers/lessons.h"

namespace wd::forge {
namespace {

constexpr double kTickSeconds = 0.1;
constexpr double kHeartbeatSeconds = 1;  // a kill forgets at most this much of the time spent
constexpr double kLongestRestSeconds = 300;
constexpr double kLockPatienceSeconds = 1;  // `status` holds the run's lock for an instant
constexpr std::string_view kGivenTeam = "given";

// One worker, and the loop that gives it turns.
class Seat {
 public:
  Seat(Run& run, const TeamConfig& team, int number, std::unique_ptr<Worker> worker)
      : run_(run), team_(team), name_(fmt::format("{}-{}", team.name, number)), worker_(std::move(worker)) {}

  void raise_objections(const std::stop_token& stop) {
    for (const Track& track : run_.ledger().tracks()) {
      if (!track.wanted || track.state == track_state::kBlocked) continue;
      const std::string objection = is_ours(track) ? worker_->objection(run_, track, stop) : kNotOurs;
      if (stop.stop_requested()) return;
      if (!objection.empty()) run_.ledger().decline(track.id, team_.name, objection);
    }
  }

  void work(const std::stop_token& stop) {
    while (!retired_) {
      std::optional<WorkerRecord> turn;
      if (!run_.wait_until([&] { return (turn = next_turn()).has_value(); }, stop) || !turn) return;
      try {
        take(*turn, stop);
        faults_ = 0;
      } catch (const FinalFault& fault) {
        recover(fault.what(), team_.max_faults, stop);
      } catch (const std::exception& fault) {
        recover(fault.what(), faults_ + 1, stop);
      }
      run_.notify();
    }
  }

  [[nodiscard]] bool has_retired() const { return retired_; }
  [[nodiscard]] bool is_done_at(Id event) const { return retired_ || idle_at_ == event; }

 private:
  static constexpr Id kBusy = -1;
  static constexpr const char* kNotOurs = "it is not among this entry's problems";

  [[nodiscard]] bool is_ours(const Track& track) const {
    const auto is_named = [&](const std::string& prefix) { return track.name.starts_with(prefix); };
    return team_.problems.empty() || std::ranges::any_of(team_.problems, is_named);
  }

  // Whatever could open a track to this worker adds an event, so it need not ask again until there is a new one.
  std::optional<WorkerRecord> next_turn() {
    const Id event = run_.ledger().last_event();
    if (idle_at_ == event) return std::nullopt;
    std::optional<WorkerRecord> turn =
        run_.ledger().begin_turn({name_, team_.name, team_.attempts_per_turn, 0, run_.shares()});
    idle_at_ = turn ? kBusy : event;
    return turn;
  }

  void take(const WorkerRecord& record, const std::stop_token& stop) {
    Ledger& ledger = run_.ledger();
    const Track track = ledger.track(record.track);
    const std::string objection = is_ours(track) ? worker_->work({run_, record, track, stop}) : kNotOurs;
    if (!objection.empty()) ledger.decline(record.track, team_.name, run_.secrets().redact(objection));
    const bool had_its_chance = objection.empty() && !stop.stop_requested() && ledger.run().exhausted().empty();
    ledger.end_turn(name_, had_its_chance && ledger.worker(name_).value_or(record).used == 0);
  }

  void recover(const std::string& fault, int faults, const std::stop_token& stop) {
    if (stop.stop_requested()) {
      run_.ledger().end_turn(name_);
      return;
    }
    faults_ = faults;
    const bool last = faults_ >= team_.max_faults;
    run_.ledger().record_fault(name_, (last ? "retired: " : "") + run_.secrets().redact(fault));
    retired_ = last;
    if (!last) sleep_for(std::min(std::pow(4.0, faults_ - 1), kLongestRestSeconds), stop);
  }

  Run& run_;
  const TeamConfig& team_;
  std::string name_;
  std::unique_ptr<Worker> worker_;
  int faults_ = 0;
  std::atomic<Id> idle_at_ = kBusy;
  std::atomic<bool> retired_ = false;
};

// Nothing if it is not free within the time, or stop is requested.
std::optional<Descriptor> take_lock(const fs::path& file, double seconds, const std::stop_token& stop) {
  const Clock::time_point start = Clock::now();
  std::optional<Descriptor> lock = try_lock(file);
  while (!lock && seconds_since(start) < seconds && sleep_for(kTickSeconds, stop)) lock = try_lock(file);
  return lock;
}

void enrol(Run& run, std::vector<ProblemRecord> problems, const std::string& detected_hardware) {
  const Config& config = run.config();
  Enrolment enrolment{config.terms, config.executor.hardware,  std::move(problems), config.languages,
                      {},           config.planner.has_value()};
  if (!detected_hardware.empty()) {
    require(enrolment.hardware.empty() || enrolment.hardware == detected_hardware,
            "the config asks for {}, and this host has {}", enrolment.hardware, detected_hardware);
    enrolment.hardware = detected_hardware;
  }
  for (const TeamConfig& team : config.teams) enrolment.teams.push_back(team.name);
  run.ledger().enrol(enrolment);
}

// The kernels that come with a problem. After a restart they are repeats, which are free.
void submit_given(Run& run, const Track& track) {
  const fs::path folder = fs::path(run.ledger().problem(track.problem).directory) / "solutions";
  const std::string given(kGivenTeam);
  for (const fs::path& file : solution_files(folder)) {
    try {
      Solution solution = load_solution(file, run.problem_of(track.id).definition);
      if (!track.language.empty() && track.language != solution.language()) continue;
      if (solution.needs_gpu() && run.target().device != Device::kCuda) continue;
      run.submit({track.id, given, given, std::move(solution), "solutions/" + file.filename().string()});
    } catch (const Error& error) {
      run.ledger().log(event_kind::kFault, track.id, given, error.what());
    }
  }
}

bool any_track(Ledger& ledger, const std::function<bool(const Track&)>& holds) {
  return std::ranges::any_of(ledger.tracks(), [&](const Track& track) { return track.wanted && holds(track); });
}

bool only_misses(Ledger& ledger) {
  const auto is_miss = [](const Event& event) { return event.kind == event_kind::kMiss; };
  return !any_track(ledger, [](const Track& track) { return track.attempts > 0; }) &&
         std::ranges::any_of(ledger.events_after(0), is_miss);
}

bool awaits_manual_workers(Run& run) {
  const auto is_manual = [](const TeamConfig& team) { return team.kind == TeamConfig::Kind::kManual; };
  return !run.is_offline() && std::ranges::any_of(run.config().teams, is_manual) &&
         any_track(run.ledger(), [](const Track& track) { return track.state == track_state::kOpen; });
}

Conclusion out_of_work(Ledger& ledger, const std::deque<Seat>& seats) {
  if (!seats.empty() && std::ranges::all_of(seats, &Seat::has_retired)) return {"every worker has retired", true};
  if (!any_track(ledger, [](const Track& track) { return track.state != track_state::kBlocked; })) {
    return {"no problem can be judged", true};
  }
  if (!ledger.attempts_in(stage::kExported, 1).empty()) return {"the workers wait for verdicts from the offline host"};
  return {"the workers have nothing more to try"};
}

std::optional<Conclusion> conclusion_of(Run& run, const std::deque<Seat>& seats, PlanningAgent* planner,
                                        bool serve_manual) {
  Ledger& ledger = run.ledger();
  // Before the snapshot, which then holds whatever it reopened.
  const std::int64_t outcomes = ledger.outcomes();
  bool planned = planner == nullptr || planner->is_up_to_date();
  RunRecord record;
  bool judging = false;
  Id event = 0;
  ledger.snapshot([&] {
    record = ledger.run();
    judging = !ledger.attempts_in(stage::kQueued, 1).empty();
    event = ledger.last_event();
    planned = planned && (planner == nullptr || outcomes == ledger.outcomes());
  });
  const Amounts& budget = record.terms.budget;
  if (budget.seconds > 0 && record.spent.seconds >= budget.seconds) return Conclusion{record.exhausted()};
  if (judging) return std::nullopt;
  if (budget.attempts > 0 && record.spent.attempts >= budget.attempts) return Conclusion{record.exhausted()};
  if (!std::ranges::all_of(seats, [&](const Seat& seat) { return seat.is_done_at(event); })) return std::nullopt;
  if (!record.exhausted().empty()) return Conclusion{record.exhausted()};
  if (serve_manual && awaits_manual_workers(run)) return std::nullopt;
  if (!planned) {
    planner->ask_for_last_word();
    return std::nullopt;
  }
  return out_of_work(ledger, seats);
}

Conclusion supervise(Run& run, const std::deque<Seat>& seats, PlanningAgent* planner, const CampaignOptions& options,
                     const std::stop_token& stop) {
  std::optional<Conclusion> conclusion;
  Clock::time_point counted_until = Clock::now();
  const auto count_time = [&] { run.ledger().add_seconds(seconds_since(std::exchange(counted_until, Clock::now()))); };
  while (!(conclusion = conclusion_of(run, seats, planner, options.start_workers)) && sleep_for(kTickSeconds, stop)) {
    if (seconds_since(counted_until) >= kHeartbeatSeconds) count_time();
    if (options.on_progress) options.on_progress();
  }
  count_time();
  return conclusion.value_or(Conclusion{"interrupted"});
}

}  // namespace

std::vector<ProblemRecord> survey_problems(const fs::path& root, const fs::path& run_folder) {
  std::vector<ProblemRecord> records;
  const fs::path own = fs::weakly_canonical(run_folder);
  const fs::path top = fs::is_directory(root) ? fs::canonical(root) : root;
  for (const fs::path& directory : find_problems(top)) {
    const fs::path within_run = directory.lexically_relative(own);
    if (stays_inside(within_run) && (*within_run.begin() == "work" || *within_run.begin() == "slurm")) continue;
    ProblemRecord& record = records.emplace_back();
    record.name = directory == top ? directory.filename() : directory.lexically_relative(top);
    record.subset = directory.parent_path().filename();
    record.directory = directory;
    try {
      const Problem problem = load_problem(directory);
      record.digest = problem.digest;
      for (const Workload& workload : problem.workloads) record.workloads.push_back(workload.uuid);
      require_data(problem);
    } catch (const Error& error) {
      record.fault = error.what();
    }
  }
  require(!records.empty(), "{}: no problem is in this folder or under it (none has a definition.json)", root.string());
  return records;
}

Conclusion run_campaign(Run& run, const CampaignOptions& options) {
  const std::optional<Descriptor> alone = take_lock(run.run_lock(), kLockPatienceSeconds, options.stop);
  require(alone.has_value(), "{}: another `warpforge run` is at work in this folder", run.folder().string());
  // A `warpforge submit` may be serving the queue.
  const std::optional<Descriptor> judging = take_lock(run.judge_lock(), INFINITY, options.stop);
  if (!judging) return {"interrupted"};

  std::deque<Seat> seats;
  std::vector<Seat*> leaders;
  for (const TeamConfig& team : run.config().teams) {
    for (int number = 1; options.start_workers && number <= team.count; ++number) {
      seats.emplace_back(run, team, number, options.worker(team));
      if (number == 1) leaders.push_back(&seats.back());
    }
  }
  std::unique_ptr<PlanningAgent> planner;
  if (options.start_workers && run.config().planner)
    planner = std::make_unique<PlanningAgent>(run, *run.config().planner);
  ThreadGroup threads(options.stop);
  const std::shared_ptr<Executor> executor = options.executor(run, threads.token());
  install_documents(run);
  check_earlier_runs(run);
  enrol(run, options.problems, executor->hardware());
  for (const Track& track : run.ledger().tracks()) {
    if (track.wanted && track.state != track_state::kBlocked) submit_given(run, track);
  }
  // After those, which search may be able to tune.
  for (Seat* leader : leaders) leader->raise_objections(threads.token());
  run.tracer().rest();

  serve_queue(run, executor, threads);
  if (planner) threads.spawn([&, stop = threads.token()] { planner->work(stop); });
  for (Seat& seat : seats) {
    threads.spawn([&, stop = threads.token()] {
      if (run.wait_until([&] { return !planner || planner->has_begun(); }, stop)) seat.work(stop);
    });
  }
  Conclusion conclusion = supervise(run, seats, planner.get(), options, threads.token());
  try {
    threads.finish();
  } catch (const BusyHost& busy) {
    conclusion = {busy.what(), true};
  }
  if (only_misses(run.ledger())) {
    conclusion = {conclusion.reason + "; no worker gave a candidate", true};
  }
  run.ledger().log(event_kind::kStop, 0, "", conclusion.reason);
  return conclusion;
}

}  // namespace wd::forge
