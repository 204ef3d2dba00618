#include "forge/judge/judge.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <deque>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "forge/judge/quiet.h"
#include "forge/judge/trial.h"
#include "forge/system/sandbox.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

std::string utc_now() {
  const std::time_t now = std::time(nullptr);
  std::tm parts = {};
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%FT%TZ", gmtime_r(&now, &parts))};
}

Trace blank_trace(const Problem& problem, const Workload& workload, const Solution& solution) {
  Trace trace;
  trace.definition = problem.definition.name;
  trace.solution = solution.name;
  trace.workload_uuid = workload.uuid;
  trace.workload_json = workload.json;
  trace.axes = describe(problem.definition, workload);
  trace.sandbox = sandbox_kind();
  trace.hardware = "none";
  trace.timestamp = utc_now();
  return trace;
}

// Keeps other warpforge processes that share the cache off the device while this one times, and the reverse.
class DeviceLock {
 public:
  DeviceLock(const JudgeOptions& options, const std::string& device_id) : stop_(options.stop) {
    const fs::path path = options.cache_dir / "locks" / sha256(device_id);
    fs::create_directories(path.parent_path());
    file_ = Descriptor(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  }

  // LOCK_SH to set up, LOCK_EX to time, or LOCK_UN.
  void set(int mode) {
    while (flock(file_.get(), mode | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      require(!stop_.stop_requested(), "interrupted");
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  }

 private:
  std::stop_token stop_;
  Descriptor file_;
};

// A built solution, and its process for as long as that lives.
class Contestant {
 public:
  Contestant(Role role, Contender contender, const Definition& definition, JudgeOptions options)
      : role_(role),
        contender_(std::move(contender)),
        definition_(definition),
        options_(std::move(options)),
        verdict_(contender_.earlier) {}

  Entrant enter() {
    start(process_, role_);
    if (role_ == Role::kCandidate && options_.device == Device::kCuda) start(replayer_, Role::kReplayer);
    if (replayer_ && options_.counters) start(profiler_, Role::kProfiler);
    return {contender_.solution, *process_, replayer_.get(), profiler_.get()};
  }

  // Adds a workload's trace, which is already refused if there is no point in trying.
  bool open_trace(const Problem& problem, const Workload& workload) {
    verdict_.traces.push_back(blank_trace(problem, workload, contender_.solution));
    trace().resources = contender_.build.resources;
    if (hopeless_) refuse(trace(), *hopeless_);
    return !hopeless_;
  }

  void close_trace() {
    if (hopeless_) return;
    if (process_ && !process_->usable() && !process_->started()) {
      hopeless_ = Refusal(trace().status, trace().log);
    } else if (trace().status == Status::kTimeout) {
      hopeless_ = Refusal(Status::kTimeout, "Not run, since an earlier workload ran out of time.");
    }
  }

  void report_progress() const {
    // An interruption can pass for the candidate's fault.
    if (contender_.on_progress && !options_.stop.stop_requested()) contender_.on_progress(verdict_);
  }

  void give_up(const Refusal& refusal) { hopeless_ = refusal; }
  [[nodiscard]] bool has_failed() const { return !verdict_.traces.empty() && !verdict_.passed(); }
  [[nodiscard]] Trace& trace() { return verdict_.traces.back(); }
  [[nodiscard]] const Verdict& verdict() const { return verdict_; }

 private:
  void start(std::unique_ptr<Candidate>& process, Role role) const {
    if (process && process->usable()) return;
    process = std::make_unique<Candidate>(role, contender_.solution, contender_.build, definition_, options_);
  }

  Role role_;
  Contender contender_;
  const Definition& definition_;
  JudgeOptions options_;
  std::unique_ptr<Candidate> process_;
  std::unique_ptr<Candidate> replayer_;
  std::unique_ptr<Candidate> profiler_;
  Verdict verdict_;
  std::optional<Refusal> hopeless_;
};

}  // namespace

class Judge::Session {
 public:
  explicit Session(JudgeOptions options) : options_(std::move(options)) {
    require(options_.min_calls >= 1 && options_.max_calls >= 1, "a workload needs at least one timed call");
    facts_ = device_facts(options_.device, options_.gpu);
    reference_ = std::make_unique<Reference>(options_);
  }

  [[nodiscard]] Build build(const Solution& solution) const {
    CompileOptions options;
    options.cache_dir = options_.cache_dir;
    options.stop = options_.stop;
    return compile(solution, facts_.target, options);
  }

  std::vector<Verdict> judge(const Problem& problem, const std::vector<Contender>& heat) {
    require_data(problem);
    std::deque<Contestant> field;
    for (const Contender& contender : heat) {
      require(!contender.build.deferred, "a torch extension for the GPU needs a torch with CUDA");
      field.emplace_back(Role::kCandidate, contender, problem.definition, options_);
      if (!contender.build.ok) field.back().give_up(Refusal(Status::kCompileError, contender.build.log));
    }
    const bool any_built = std::ranges::any_of(heat, [](const Contender& contender) { return contender.build.ok; });
    const std::unique_ptr<Contestant> baseline = any_built ? own_baseline(problem) : nullptr;
    const std::scoped_lock lock(mutex_);
    for (std::size_t i = 0; i < problem.workloads.size(); ++i) judge_workload(problem, i, field, baseline.get());
    std::vector<Verdict> verdicts;
    verdicts.reserve(field.size());
    for (const Contestant& contestant : field) verdicts.push_back(contestant.verdict());
    return verdicts;
  }

  void compile_baseline(const Problem& problem) {
    const std::scoped_lock lock(mutex_);
    for (const Workload& workload : problem.workloads) {
      if (!reference_->healthy()) reference_ = std::make_unique<Reference>(options_);
      reference_->await_start();
      DeviceLock device(options_, reference_->device_id());
      device.set(LOCK_SH);
      try {
        reference_->survey(problem, workload, true);
      } catch (const Refusal&) {  // NOLINT(bugprone-empty-catch): the verdicts will name the fault
      }
    }
  }

 private:
  [[nodiscard]] std::unique_ptr<Contestant> own_baseline(const Problem& problem) const {
    if (!problem.rules.baseline) return nullptr;
    Build built = build(*problem.rules.baseline);
    require(built.ok && !built.deferred, "{}: its baseline does not build: {}", problem.directory.string(), built.log);
    // A short limit is for candidates that hang. A library may need longer to load.
    JudgeOptions patient = options_;
    patient.timeout_seconds = std::max(options_.timeout_seconds, JudgeOptions{}.timeout_seconds);
    return std::make_unique<Contestant>(Role::kBaseline, Contender{*problem.rules.baseline, std::move(built), {}, {}},
                                        problem.definition, std::move(patient));
  }

  void judge_workload(const Problem& problem, std::size_t index, std::deque<Contestant>& field, Contestant* baseline) {
    const Workload& workload = problem.workloads[index];
    const Clock::time_point start = Clock::now();
    std::vector<Contestant*> listed;
    std::vector<Contestant*> running;
    for (Contestant& contestant : field) {
      if (contestant.verdict().traces.size() > index) continue;
      if (options_.stop_at_failure && contestant.has_failed()) continue;
      listed.push_back(&contestant);
      if (contestant.open_trace(problem, workload)) running.push_back(&contestant);
    }
    if (!running.empty()) try_workload(problem, workload, running, baseline);
    for (Contestant* contestant : running) {
      contestant->trace().seconds = seconds_since(start);
      if (contestant->trace().status == Status::kTimeout) blame_load();
    }
    for (Contestant* contestant : listed) {
      contestant->close_trace();
      Trace& trace = contestant->trace();
      trace.hardware = facts_.name;
      trace.libs = reference_->libs();
      contestant->report_progress();
      if (options_.on_trace) options_.on_trace(trace);
    }
  }

  // On a busy host, running out of time says nothing about the candidate. Other lanes would pass for load.
  void blame_load() const {
    if (options_.ignore_load || options_.alone || options_.device != Device::kCpu) return;
    const std::string cause = load_on_cores();
    if (!cause.empty() && !load_on_cores().empty())
      fail(ErrorKind::kDevice, "a candidate ran out of time while {}", cause);
  }

  void try_workload(const Problem& problem, const Workload& workload, const std::vector<Contestant*>& running,
                    Contestant* baseline) {
    if (!reference_->healthy()) reference_ = std::make_unique<Reference>(options_);
    // All of the processes start side by side.
    for (Contestant* contestant : running) contestant->enter();
    const std::optional<Entrant> rival = baseline != nullptr ? std::optional(baseline->enter()) : std::nullopt;
    std::vector<Entry> entries;
    for (Contestant* contestant : running) {
      const Entry entry = {contestant->enter(), contestant->trace()};
      try {
        entry.entrant.process.await_start();
        entries.push_back(entry);
      } catch (const Refusal& refusal) {
        refuse(entry.trace, refusal);
      }
    }
    if (entries.empty()) return;
    reference_->await_start();
    DeviceLock lock(options_, reference_->device_id());
    lock.set(LOCK_SH);
    try {
      run_trial(problem, workload, *reference_, entries, rival ? &*rival : nullptr, options_,
                [&](const std::function<void()>& timing) { time_alone(lock, timing); });
    } catch (const Refusal& refusal) {
      for (const Entry& entry : entries) {
        if (entry.trace.log.empty()) refuse(entry.trace, refusal);
      }
    }
  }

  void time_alone(DeviceLock& lock, const std::function<void()>& timing) const {
    lock.set(LOCK_UN);
    const auto locked = [&] {
      DeviceLock exclusive(options_, reference_->device_id());
      exclusive.set(LOCK_EX);
      timing();
    };
    options_.alone ? options_.alone(locked) : locked();
  }

  JudgeOptions options_;
  DeviceFacts facts_;
  std::mutex mutex_;
  std::unique_ptr<Reference> reference_;
};

bool load_is_ignored() {
  const std::string setting = variable("WARPFORGE_LOAD");
  require(setting.empty() || setting == "ignore", "WARPFORGE_LOAD can only be \"ignore\", not \"{}\"", setting);
  return !setting.empty();
}

Judge::Judge(JudgeOptions options) : session_(std::make_unique<Session>(std::move(options))) {}

Judge::~Judge() = default;

Verdict Judge::judge(const Problem& problem, const Solution& solution) {
  return judge(problem, solution, session_->build(solution));
}

Verdict Judge::judge(const Problem& problem, const Solution& solution, const Build& build) {
  return judge(problem, std::vector<Contender>{{solution, build, {}, {}}}).front();
}

std::vector<Verdict> Judge::judge(const Problem& problem, const std::vector<Contender>& heat) {
  return session_->judge(problem, heat);
}

void Judge::compile_baseline(const Problem& problem) { session_->compile_baseline(problem); }

Verdict compile_failure(const Problem& problem, const Solution& solution, const Build& build) {
  Verdict verdict;
  for (const Workload& workload : problem.workloads) {
    Trace& trace = verdict.traces.emplace_back(blank_trace(problem, workload, solution));
    trace.status = Status::kCompileError;
    trace.log = build.log;
  }
  return verdict;
}

}  // namespace wd::forge
