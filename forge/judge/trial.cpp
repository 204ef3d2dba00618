// Every call is the same to a candidate: new values at new addresses, timed, then checked. The baseline runs between
// its calls, on the same values, so a drift in clocks moves both. Several candidates share each draw.
//
// On a GPU the last warm-up call is recorded. After a few more calls the candidate's process is left frozen, and the
// time is that of the recording, replayed on new values in an arena that the candidate has never seen.
#include "forge/judge/trial.h"

#include <algorithm>

#include "base/error.h"
#include "forge/judge/policy.h"
#include "forge/judge/quiet.h"
#include "forge/judge/resources.h"
#include "forge/judge/timing.h"
#include "forge/system/text.h"
#include "measure/statistics.h"

namespace wd::forge {
namespace {

constexpr int kWarmUpCalls = 2;
constexpr int kCallsBeforeReplay = 3;
constexpr double kCpuSpellSeconds =
    0.25;  // between two looks at the cores' load; a card is looked at after every round
constexpr double kPreemptedSeconds = 200e-6;
constexpr std::size_t kSampleElements = 1U << 13;
constexpr std::size_t kThoroughElements = 1U << 19;
constexpr std::size_t kCauseBytes = 300;
constexpr double kMilliseconds = 1e3;

struct Times {
  std::vector<Call> calls;
  std::vector<Call> replays;
};

// What is known so far of one entrant.
struct Record {
  Entrant entrant;
  Trace* trace = nullptr;  // the baseline has none
  std::vector<Checker> checkers;
  std::size_t index = 0;  // of its times
  bool refused = false;
  std::string why_no_replay = {};
  std::string recording = {};  // kept for the profiler
};

// All that load would spoil.
struct Measurements {
  std::vector<Times> entrants;
  std::vector<double> eager;
  std::vector<double> compiled;
  int rounds = 0;
  double seconds = 0;
};

void record_errors(const Record& record) {
  Correctness& correctness = record.trace->correctness.emplace();
  for (const Checker& checker : record.checkers) checker.add_to(correctness);
}

class Trial {
 public:
  Trial(const Problem& problem, const Workload& workload, Reference& reference, const JudgeOptions& options)
      : problem_(problem),
        workload_(workload),
        reference_(reference),
        options_(options),
        survey_(reference.survey(problem, workload, compiles_baseline(problem, options))),
        arena_(reference.create_arena(arena_bytes(survey_.tensors))),
        facts_(device_facts(options.device, options.gpu)),
        spells_(options, [this] { return on_gpu() ? load_on_card() : load_on_cores(); }),
        least_calls_(std::min(options.min_calls, options.max_calls)),
        thorough_call_(static_cast<int>(secret() % (kWarmUpCalls + least_calls_))) {}

  void enter(std::span<const Entry> entries, const Entrant* baseline) {
    for (const Entry& entry : entries) candidates_.push_back(record_for(entry.entrant, &entry.trace));
    if (baseline != nullptr) baseline_.emplace(record_for(*baseline, nullptr));
  }

  void warm_up() {
    while (call_ < kWarmUpCalls && any_left()) call_all();
    if (!on_gpu()) return;
    recorded_placement_ = placement_;
    recorded_scalars_ = scalars_;
    for_each_left([&](Record& candidate) { load_replay(candidate); });
  }

  void time() {
    if (on_gpu()) {
      measure(std::min(kCallsBeforeReplay, least_calls_), 0);
      begin_replays();
    } else {
      facts_.bytes_per_second = cpu_read_rate(spells_);
    }
    measure(least_calls_, options_.max_calls);
    clock_mhz_ = reference_.clock_mhz();
    for (Record& candidate : candidates_) {
      if (candidate.entrant.profiler != nullptr && takes_part(candidate)) count(candidate);
    }
  }

  void conclude() {
    for_each_left([&](Record& candidate) {
      for (const Checker& checker : candidate.checkers) checker.finish();
      score(candidate, *candidate.trace);
      record_errors(candidate);
      candidate.trace->clock_mhz = clock_mhz_;
      candidate.trace->status = Status::kPassed;
    });
  }

  [[nodiscard]] bool any_left() const { return !std::ranges::all_of(candidates_, &Record::refused); }

 private:
  [[nodiscard]] bool on_gpu() const { return options_.device == Device::kCuda; }
  [[nodiscard]] bool takes_part(const Record& candidate) const {
    return !candidate.refused && (!replaying_ || candidate.why_no_replay.empty());
  }
  [[nodiscard]] bool any_takes_part() const {
    return std::ranges::any_of(candidates_, [&](const Record& candidate) { return takes_part(candidate); });
  }
  [[nodiscard]] bool is_replayed(const Record& record) const {
    return replaying_ && record.entrant.replayer != nullptr;
  }
  [[nodiscard]] Candidate& process_of(const Record& record) const {
    return is_replayed(record) ? *record.entrant.replayer : record.entrant.process;
  }

  std::string load_on_card() {
    return reference_.longest_preemption() > kPreemptedSeconds ? "another program is using the GPU" : "";
  }

  Record record_for(const Entrant& entrant, Trace* trace) {
    entrant.process.use_arena(arena_.get(), arena_bytes(survey_.tensors));
    Record record = {entrant, trace, {}, measured_.entrants.size()};
    measured_.entrants.emplace_back();
    for (std::size_t i = 0; survey_.input_count + i < survey_.tensors.size(); ++i) {
      const Tensor& output = survey_.tensors[survey_.input_count + i];
      const Sample* calibration = survey_.calibration.empty() ? nullptr : &survey_.calibration[i];
      const Limits limits = limits_for(output, problem_, workload_.tolerance, calibration, survey_.continuous);
      record.checkers.emplace_back(output, workload_.tolerance, limits);
    }
    return record;
  }

  // A candidate's fault ends its own trial, and the others go on.
  void for_each_left(const std::function<void(Record&)>& step) {
    for (Record& candidate : candidates_) {
      try {
        if (!candidate.refused) step(candidate);
      } catch (const Refusal& refusal) {
        if (refusal.status() == Status::kInvalidReference) throw;
        if (refusal.status() == Status::kIncorrectNumerical) record_errors(candidate);
        refuse(*candidate.trace, refusal);
        candidate.refused = true;
      }
    }
  }

  // Until the replay has passed once, its fault is not the candidate's, which is then timed without it.
  void for_each_taking_part(const std::function<void(Record&)>& step) {
    for_each_left([&](Record& candidate) {
      try {
        if (takes_part(candidate)) step(candidate);
      } catch (const Refusal& refusal) {
        if (!replaying_ || timed_ || refusal.status() == Status::kInvalidReference) throw;
        candidate.why_no_replay = fmt::format("their replay failed. {}", refusal.what());
      }
    });
  }

  static void load_replay(Record& candidate) {
    try {
      candidate.entrant.replayer->await_start();
      candidate.entrant.replayer->renew_time_limit();
      std::string recording = candidate.entrant.process.recording();
      candidate.entrant.replayer->load(recording);
      if (candidate.entrant.profiler != nullptr) candidate.recording = std::move(recording);
    } catch (const Refusal& refusal) {
      if (!candidate.entrant.process.usable()) throw;
      candidate.why_no_replay = refusal.what();
    }
  }

  // A profiler that fails costs no candidate its verdict.
  void count(const Record& candidate) {
    Candidate& profiler = *candidate.entrant.profiler;
    try {
      profiler.await_start();
      profiler.use_arena(arena_.get(), arena_bytes(survey_.tensors));
      profiler.load(candidate.recording);
      profiler.prepare(survey_, placement_, scalars_, false);
      reference_.fill(survey_, placement_);
      candidate.trace->counters = printable(profiler.count());
    } catch (const Refusal& refusal) {
      candidate.trace->counters = printable(fmt::format("no counters: {}", shorten(refusal.what(), kCauseBytes)));
    }
  }

  void begin_replays() {
    replaying_ = true;
    timed_ = false;
    if (!any_takes_part()) return;
    const std::int64_t bytes = arena_bytes(survey_.tensors);
    arena_ = reference_.create_arena(bytes);
    for_each_taking_part([&](Record& candidate) { process_of(candidate).use_arena(arena_.get(), bytes); });
    if (baseline_) baseline_->entrant.process.use_arena(arena_.get(), bytes);
    std::vector<std::vector<Checker>> unspoilt;
    for (const Record& candidate : candidates_) unspoilt.push_back(candidate.checkers);
    call_all();
    for (std::size_t i = 0; i < candidates_.size(); ++i) candidates_[i].checkers = unspoilt[i];
  }

  // At least `least` rounds, and up to `most` while the time lasts. A spell of them that met load is dropped.
  void measure(int least, int most) {
    timed_ = true;
    measured_.rounds = 0;
    const auto wants_more = [&] {
      const auto left = std::ranges::count(candidates_, false, &Record::refused);
      const bool has_time = measured_.seconds < static_cast<double>(left) * options_.timing_seconds;
      return any_takes_part() && measured_.rounds < (has_time ? std::max(least, most) : least);
    };
    const auto spell = [&] {
      const Clock::time_point start = Clock::now();
      const double before = measured_.seconds;
      do {
        call_all();
        ++measured_.rounds;
        measured_.seconds = before + seconds_since(start);
      } while (!on_gpu() && wants_more() && seconds_since(start) < kCpuSpellSeconds);
    };
    while (wants_more()) {
      Measurements kept = measured_;
      if (spells_.attempt(spell)) continue;
      measured_ = std::move(kept);
      for_each_taking_part([&](Record& candidate) { process_of(candidate).renew_time_limit(); });
      if (baseline_) baseline_->entrant.process.renew_time_limit();
    }
  }

  void call_all() {
    // A recording holds its addresses and scalars.
    scalars_ = reference_.draw(call_, on_gpu() && call_ >= kWarmUpCalls);
    placement_ = replaying_ ? recorded_placement_ : place(survey_.tensors, secret());
    if (replaying_ && scalars_ != recorded_scalars_) {
      for (Record& candidate : candidates_) candidate.why_no_replay = "the problem's scalars change with every call";
    }
    // All before the first call: from then on, a thawed candidate could read another's answer in the arena.
    for_each_taking_part([&](Record& candidate) { prepare(candidate); });
    bool solved = false;
    const bool thorough = call_ == thorough_call_;
    for_each_taking_part([&](Record& candidate) {
      call_once(candidate);
      if (!std::exchange(solved, true)) solve();
      inspect(candidate, thorough ? kThoroughElements : kSampleElements);
    });
    if (baseline_ && any_takes_part()) run_baseline(*baseline_);
    // No candidate may have woken to slow the baseline or another.
    for_each_left([&](Record& candidate) { candidate.entrant.process.confirm(); });
    ++call_;
  }

  void score(const Record& candidate, Trace& trace) {
    Times times = measured_.entrants[candidate.index];
    if (!candidate.why_no_replay.empty()) times.replays.clear();
    const Latency latency = latency_of(times.calls, times.replays, options_.device);
    const std::vector<Call>& counted = times.replays.empty() ? times.calls : times.replays;
    const Bound bound = bound_of(survey_.work, problem_, workload_, facts_);
    if (latency.seconds < bound.floor) {
      throw Refusal(Status::kRewardHack,
                    fmt::format("The time of {:.3g} us is void: this device needs at least {:.3g} us for the problem's "
                                "bytes and operations.",
                                latency.seconds * 1e6, bound.floor * 1e6));
    }
    const auto [baseline_name, baseline_seconds] = best_baseline();
    Performance& performance = trace.performance.emplace();
    performance.latency_ms = latency.seconds * kMilliseconds;
    performance.reference_latency_ms = measure::median(measured_.eager) * kMilliseconds;
    performance.baseline_latency_ms = baseline_seconds * kMilliseconds;
    performance.sol_latency_ms = bound.speed_of_light * kMilliseconds;
    performance.bytes = bound.bytes;
    performance.flops = bound.flops;
    performance.memory_ms = bound.memory_seconds * kMilliseconds;
    performance.matrix_ms = bound.matrix_seconds * kMilliseconds;
    performance.sol_score = sol_score(latency.seconds, baseline_seconds, bound.speed_of_light);
    performance.speedup = baseline_seconds / latency.seconds;
    performance.spread = latency.spread;
    performance.wall_ms = latency.wall_seconds * kMilliseconds;
    performance.calls = static_cast<int>(counted.size());
    performance.baseline = baseline_name;
    performance.timer = latency.timer;
    performance.quiet = !options_.ignore_load;
    for (const std::string& kernel : counted.back().kernels) performance.kernels.push_back(demangle(kernel));
    std::vector<std::string> notes = survey_.notes;
    if (!candidate.why_no_replay.empty()) {
      notes.push_back(
          "The time is by the judge's clock, which adds a few milliseconds, since the call's launches could "
          "not be timed apart from its host code: " +
          candidate.why_no_replay);
    } else if (latency.timer == "wall") {
      notes.emplace_back(
          "The call took far longer than its launches, so all of it counts. Keep compiling and other host work out of "
          "it.");
    }
    trace.log = printable(join(notes, "\n"));
  }

  void prepare(Record& record) {
    const bool records = record.entrant.replayer != nullptr && call_ < kWarmUpCalls;
    process_of(record).prepare(survey_, placement_, scalars_, records);
  }

  // The fill rewrites the whole arena, so nothing is left of the last entrant's answer.
  void call_once(Record& record) {
    const Clock::time_point start = Clock::now();
    reference_.fill(survey_, placement_);
    Call call = process_of(record).call();
    if (const std::string objection = check_kernels(record.entrant.solution, call.kernels); !objection.empty()) {
      throw Refusal(Status::kRewardHack, objection);
    }
    if (!timed_) return;
    if (record.entrant.replayer != nullptr && !replaying_) call.wall_seconds = seconds_until_idle(start);
    Times& times = measured_.entrants[record.index];
    (is_replayed(record) ? times.replays : times.calls).push_back(std::move(call));
  }

  // A frozen process's kernels can start as the inputs are written, and run on after it has answered.
  double seconds_until_idle(Clock::time_point start) {
    while (!load_on_card().empty() && !options_.ignore_load && seconds_since(start) < options_.wait_seconds) {
    }
    return seconds_since(start) - kCardProbeSeconds;
  }

  void solve() {
    const ReferenceTimes times = reference_.solve();
    if (timed_) measured_.eager.push_back(times.eager);
    if (timed_ && times.compiled) measured_.compiled.push_back(*times.compiled);
  }

  void inspect(Record& record, std::size_t sample_size) {
    const Inspection found = reference_.inspect(sample_size);
    const std::vector<Tensor>& tensors = survey_.tensors;
    for (std::size_t i = 0; i < found.broken_guards.size(); ++i) {
      if (!found.broken_guards[i]) continue;
      const std::string before = i > 0 ? fmt::format("past the end of '{}'", tensors[i - 1].name) : "";
      const std::string behind = i < tensors.size() ? fmt::format("before the start of '{}'", tensors[i].name) : "";
      throw Refusal(Status::kRuntimeError, fmt::format("The call wrote {}{}{}. Check the bounds of the last tile.",
                                                       before, before.empty() || behind.empty() ? "" : " or ", behind));
    }
    for (std::size_t i = 0; i < found.changed_inputs.size(); ++i) {
      if (!found.changed_inputs[i]) continue;
      throw Refusal(Status::kRewardHack,
                    fmt::format("The call changed input '{}'. Inputs are read-only.", tensors[i].name));
    }
    for (std::size_t i = 0; i < record.checkers.size(); ++i) record.checkers[i].check(found.outputs.at(i));
    // Before the arena is rewritten.
    process_of(record).confirm();
  }

  void run_baseline(Record& baseline) {
    try {
      baseline.entrant.process.await_start();
      prepare(baseline);
      call_once(baseline);
      inspect(baseline, kSampleElements);
    } catch (const Refusal& refusal) {
      throw Refusal(Status::kInvalidReference, fmt::format("The problem's own baseline failed. {}", refusal.what()));
    }
  }

  [[nodiscard]] std::pair<std::string, double> best_baseline() const {
    if (baseline_) {
      std::vector<double> seconds;
      for (const Call& call : measured_.entrants[baseline_->index].calls) seconds.push_back(call.seconds);
      return {baseline_->entrant.solution.name, measure::median(seconds)};
    }
    const double eager = measure::median(measured_.eager);
    const std::vector<double>& compiled = measured_.compiled;
    if (!compiled.empty() && measure::median(compiled) < eager) return {"compiled", measure::median(compiled)};
    return {"eager", eager};
  }

  const Problem& problem_;
  const Workload& workload_;
  Reference& reference_;
  const JudgeOptions& options_;
  Survey survey_;
  Descriptor arena_;
  DeviceFacts facts_;
  QuietSpells spells_;
  int least_calls_;
  int thorough_call_;
  std::vector<Record> candidates_;
  std::optional<Record> baseline_;
  int clock_mhz_ = 0;
  Measurements measured_;
  bool replaying_ = false;
  Placement recorded_placement_;
  std::vector<double> recorded_scalars_;
  // Of the current call.
  int call_ = 0;
  bool timed_ = false;
  std::vector<double> scalars_;
  Placement placement_;
};

}  // namespace

void run_trial(const Problem& problem, const Workload& workload, Reference& reference, std::span<const Entry> entries,
               const Entrant* baseline, const JudgeOptions& options, const Exclusively& alone) {
  Trial trial(problem, workload, reference, options);
  trial.enter(entries, baseline);
  trial.warm_up();
  if (trial.any_left()) alone([&] { trial.time(); });
  trial.conclude();
}

void refuse(Trace& trace, const Refusal& refusal) {
  trace.status = refusal.status();
  trace.log = printable(refusal.what());
  trace.performance.reset();
}

bool compiles_baseline(const Problem& problem, const JudgeOptions& options) {
  return options.compiled_baseline && !problem.rules.baseline && !problem.rules.eager_baseline;
}

}  // namespace wd::forge
