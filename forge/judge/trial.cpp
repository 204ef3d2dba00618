// Every call is the same to a candidate: new values at new addresses, timed, then checked. The baseline runs between
// its calls, on the same values, so a drift in clocks or load moves both. Several candidates share each draw.
#include "forge/judge/trial.h"

#include <cxxabi.h>

#include <algorithm>

#include "base/error.h"
#include "forge/judge/policy.h"
#include "forge/judge/timing.h"
#include "forge/system/text.h"
#include "measure/statistics.h"

namespace wd::forge {
namespace {

constexpr int kWarmUpCalls = 2;
constexpr std::size_t kSampleElements = 1U << 13;
constexpr std::size_t kThoroughElements = 1U << 19;
constexpr double kMilliseconds = 1e3;

std::string demangle(const std::string& name) {
  const std::unique_ptr<char, decltype(&std::free)> plain(abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr),
                                                          &std::free);
  return printable(std::string(plain ? plain.get() : name.c_str()).substr(0, 160));
}

// What is known so far of one entrant.
struct Record {
  Entrant entrant;
  Trace* trace = nullptr;  // the baseline has none
  std::vector<Checker> checkers;
  std::vector<Call> calls;  // the timed ones
  bool refused = false;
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
        least_calls_(std::min(options.min_calls, options.max_calls)),
        thorough_call_(static_cast<int>(secret() % (kWarmUpCalls + least_calls_))) {}

  void enter(std::span<const Entry> entries, const Entrant* baseline) {
    for (const Entry& entry : entries) candidates_.push_back(record_for(entry.entrant, &entry.trace));
    if (baseline != nullptr) baseline_.emplace(record_for(*baseline, nullptr));
  }

  void warm_up() {
    while (call_ < kWarmUpCalls && any_left()) call_all();
  }

  void time() {
    const Clock::time_point start = Clock::now();
    while (any_left() && (call_ < kWarmUpCalls + least_calls_ || wants_more(start))) call_all();
    clock_mhz_ = reference_.clock_mhz();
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
  Record record_for(const Entrant& entrant, Trace* trace) {
    entrant.process.use_arena(arena_.get(), arena_bytes(survey_.tensors));
    Record record = {entrant, trace, {}, {}};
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

  void call_all() {
    timed_ = call_ >= kWarmUpCalls;
    scalars_ = reference_.draw(call_);
    placement_ = place(survey_.tensors, secret());
    // All before the first call: from then on, a thawed candidate could read another's answer in the arena.
    for_each_left([&](Record& candidate) { prepare(candidate); });
    bool solved = false;
    for_each_left([&](Record& candidate) {
      call_once(candidate);
      if (!std::exchange(solved, true)) solve();
      inspect(candidate, call_ == thorough_call_ ? kThoroughElements : kSampleElements);
    });
    if (baseline_ && any_left()) run_baseline(*baseline_);
    ++call_;
  }

  void score(const Record& candidate, Trace& trace) {
    const Latency latency = latency_so_far(candidate);
    const Bound bound = bound_of(survey_.work, problem_, workload_, device_facts(options_.device, options_.gpu));
    if (latency.seconds < bound.floor) {
      throw Refusal(Status::kRewardHack,
                    fmt::format("The time of {:.3g} us is void: this device needs at least {:.3g} us for the problem's "
                                "bytes and operations.",
                                latency.seconds * 1e6, bound.floor * 1e6));
    }
    const auto [baseline_name, baseline_seconds] = best_baseline();
    Performance& performance = trace.performance.emplace();
    performance.latency_ms = latency.seconds * kMilliseconds;
    performance.reference_latency_ms = measure::median(eager_) * kMilliseconds;
    performance.baseline_latency_ms = baseline_seconds * kMilliseconds;
    performance.sol_latency_ms = bound.speed_of_light * kMilliseconds;
    performance.sol_score = sol_score(latency.seconds, baseline_seconds, bound.speed_of_light);
    performance.speedup = baseline_seconds / latency.seconds;
    performance.spread = latency.spread;
    performance.wall_ms = latency.wall_seconds * kMilliseconds;
    performance.calls = static_cast<int>(candidate.calls.size());
    performance.baseline = baseline_name;
    performance.timer = candidate.calls.back().device_timed ? "cupti" : "host";
    for (const std::string& kernel : candidate.calls.back().kernels) performance.kernels.push_back(demangle(kernel));
    std::vector<std::string> notes = survey_.notes;
    if (latency.doubted) {
      performance.timer = "wall";
      notes.emplace_back(
          "Calls took far longer by the judge's clock than by the runner's timer, so the judge's "
          "counts. Keep compiling and other host work out of the call.");
    }
    trace.log = join(notes, "\n");
  }

  [[nodiscard]] Latency latency_so_far(const Record& record) const {
    const Solution& solution = record.entrant.solution;
    const bool copied = !solution.destination_passing && solution.binding != Binding::kC;
    return latency_of(record.calls, options_.device, copied ? survey_.work.bytes_written : 0);
  }

  [[nodiscard]] bool wants_more(Clock::time_point start) const {
    if (call_ - kWarmUpCalls >= options_.max_calls) return false;
    double patience = 0;
    for (const Record& candidate : candidates_) {
      // More calls may clear a doubt that only a busy host has raised.
      if (!candidate.refused) patience += latency_so_far(candidate).doubted ? 3 : 1;
    }
    return seconds_since(start) < patience * options_.timing_seconds;
  }

  void prepare(Record& record) { record.entrant.process.prepare(survey_, placement_, scalars_); }

  // The fill rewrites the whole arena, so nothing is left of the last entrant's answer.
  void call_once(Record& record) {
    reference_.fill(survey_, placement_);
    Call call = record.entrant.process.call();
    if (const std::string objection = check_kernels(record.entrant.solution, call.kernels); !objection.empty()) {
      throw Refusal(Status::kRewardHack, objection);
    }
    if (timed_) record.calls.push_back(std::move(call));
  }

  void solve() {
    const ReferenceTimes times = reference_.solve();
    if (timed_) eager_.push_back(times.eager);
    if (timed_ && times.compiled) compiled_.push_back(*times.compiled);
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
    record.entrant.process.confirm();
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
      // Its wall time is not used: a candidate must gain nothing from a busy host.
      std::vector<double> seconds;
      for (const Call& call : baseline_->calls) seconds.push_back(call.seconds);
      return {baseline_->entrant.solution.name, measure::median(seconds)};
    }
    const double eager = measure::median(eager_);
    if (!compiled_.empty() && measure::median(compiled_) < eager) return {"compiled", measure::median(compiled_)};
    return {"eager", eager};
  }

  const Problem& problem_;
  const Workload& workload_;
  Reference& reference_;
  const JudgeOptions& options_;
  Survey survey_;
  Descriptor arena_;
  int least_calls_;
  int thorough_call_;
  std::vector<Record> candidates_;
  std::optional<Record> baseline_;
  int clock_mhz_ = 0;
  std::vector<double> eager_;
  std::vector<double> compiled_;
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
