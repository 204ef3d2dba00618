#include "forge/judge/judge.h"

#include <fcntl.h>
#include <sys/file.h>

#include <array>
#include <ctime>
#include <mutex>
#include <thread>

#include "base/error.h"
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

// Held while a candidate runs, so that other warpforge processes that share the cache wait their turn.
Descriptor lock_device(const JudgeOptions& options, const std::string& device_id) {
  const fs::path path = options.cache_dir / "locks" / device_id;
  fs::create_directories(path.parent_path());
  Descriptor lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  while (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    require(!options.stop.stop_requested(), "interrupted");
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return lock;
}

// A built solution, and its process for as long as that lives.
class Contestant {
 public:
  Contestant(const Solution& solution, Build build, const Definition& definition, const JudgeOptions& options)
      : solution_(solution), build_(std::move(build)), definition_(definition), options_(options) {}

  Entrant enter() {
    if (!process_ || !process_->alive())
      process_ = std::make_unique<Candidate>(solution_, build_, definition_, options_);
    return {solution_, *process_};
  }
  [[nodiscard]] bool failed_to_load() const { return process_ && !process_->alive() && !process_->started(); }

 private:
  const Solution& solution_;
  Build build_;
  const Definition& definition_;
  const JudgeOptions& options_;
  std::unique_ptr<Candidate> process_;
};

}  // namespace

class Judge::Session {
 public:
  explicit Session(JudgeOptions options) : options_(std::move(options)) {
    require(options_.min_calls >= 1 && options_.max_calls >= 1, "a workload needs at least one timed call");
    // First, since the CPU's rate is measured and nothing else should run meanwhile.
    facts_ = device_facts(options_.device, options_.gpu);
    reference_ = std::make_unique<Reference>(options_);
  }

  [[nodiscard]] Build build(const Solution& solution) const {
    CompileOptions options;
    options.cache_dir = options_.cache_dir;
    options.stop = options_.stop;
    return compile(solution, facts_.target, options);
  }

  Verdict judge(const Problem& problem, const Solution& solution, const Build& built) {
    require_data(problem);
    require(!built.deferred, "a torch extension for the GPU needs a torch with CUDA");
    if (!built.ok) return refuse_build(problem, solution, built);
    Contestant candidate(solution, built, problem.definition, options_);
    const std::unique_ptr<Contestant> baseline = own_baseline(problem);
    const std::scoped_lock lock(mutex_);
    Verdict verdict;
    std::optional<Refusal> hopeless;
    for (const Workload& workload : problem.workloads) {
      Trace trace = blank_trace(problem, workload, solution);
      try {
        if (hopeless) throw Refusal(*hopeless);
        try_workload(problem, workload, candidate, baseline.get(), trace);
      } catch (const Refusal& refusal) {
        trace.status = refusal.status();
        trace.log = printable(refusal.what());
        trace.performance.reset();
        if (candidate.failed_to_load()) {
          hopeless = refusal;
        } else if (trace.status == Status::kTimeout) {
          hopeless = Refusal(trace.status, "Not run, since an earlier workload ran out of time.");
        }
      }
      publish(trace);
      verdict.traces.push_back(std::move(trace));
      if (options_.stop_at_failure && !verdict.passed()) break;
    }
    return verdict;
  }

 private:
  void publish(Trace& trace) const {
    trace.hardware = facts_.name;
    trace.libs = reference_->libs();
    if (options_.on_trace) options_.on_trace(trace);
  }

  Verdict refuse_build(const Problem& problem, const Solution& solution, const Build& built) {
    Verdict verdict = compile_failure(problem, solution, built);
    if (options_.stop_at_failure) verdict.traces.resize(1);
    const std::scoped_lock lock(mutex_);
    for (Trace& trace : verdict.traces) publish(trace);
    return verdict;
  }

  [[nodiscard]] std::unique_ptr<Contestant> own_baseline(const Problem& problem) const {
    if (!problem.rules.baseline) return nullptr;
    Build built = build(*problem.rules.baseline);
    require(built.ok && !built.deferred, "{}: its baseline does not build: {}", problem.directory.string(), built.log);
    return std::make_unique<Contestant>(*problem.rules.baseline, std::move(built), problem.definition, options_);
  }

  void try_workload(const Problem& problem, const Workload& workload, Contestant& candidate, Contestant* baseline,
                    Trace& trace) {
    const Clock::time_point start = Clock::now();
    if (!reference_->healthy()) reference_ = std::make_unique<Reference>(options_);
    // All of the processes start side by side.
    const Entrant entrant = candidate.enter();
    const std::optional<Entrant> rival = baseline != nullptr ? std::optional(baseline->enter()) : std::nullopt;
    entrant.process.await_start();
    reference_->await_start();
    const Descriptor turn = lock_device(options_, reference_->device_id());
    run_trial(problem, workload, *reference_, entrant, rival ? &*rival : nullptr, options_, trace);
    trace.seconds = seconds_since(start);
  }

  JudgeOptions options_;
  DeviceFacts facts_;
  std::mutex mutex_;
  std::unique_ptr<Reference> reference_;
};

Judge::Judge(JudgeOptions options) : session_(std::make_unique<Session>(std::move(options))) {}

Judge::~Judge() = default;

Verdict Judge::judge(const Problem& problem, const Solution& solution) {
  return judge(problem, solution, session_->build(solution));
}

Verdict Judge::judge(const Problem& problem, const Solution& solution, const Build& build) {
  return session_->judge(problem, solution, build);
}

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
