// Tunes the knobs of the problem's own templates, of the shipped one that fits, and of the best kernel so far.
// It keeps nothing between turns: the ledger's attempts are its memory.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "forge/campaign/search/builtin.h"
#include "forge/campaign/search/surrogate.h"
#include "forge/campaign/workers/worker.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

// Before a first trip to an offline host nothing leads, so another worker's newest kernel with knobs stands in.
Id leader_or_hopeful(Run& run, const Track& track) {
  Id chosen = run.ledger().leader_of(track.id);
  if (chosen != 0 || !run.is_offline()) return chosen;
  const auto is_search = [&](const std::string& name) {
    return std::ranges::any_of(run.config().teams, [&](const TeamConfig& team) {
      return team.name == name && team.kind == TeamConfig::Kind::kSearch;
    });
  };
  for (const Attempt& attempt : run.ledger().attempts_of(track.id)) {
    if (!attempt.settled() && !attempt.family.empty() && !is_search(attempt.team)) chosen = attempt.id;
  }
  return chosen;
}

class Shelf {
 public:
  Shelf(Run& run, const Track& track, const std::stop_token& stop) : track_(track), device_(run.target().device) {
    const Problem& problem = run.problem_of(track.id);
    for (const fs::path& file : solution_files(problem.directory / "templates")) {
      offer([&] { return load_solution(file, problem.definition); }, "templates/" + file.filename().string());
    }
    offer([&] { return builtin_template(problem.definition, run.tracer().trace(problem, stop), device_); },
          "the reference");
    const Id leader = leader_or_hopeful(run, track);
    if (leader != 0) offer([&] { return run.solution_of(leader); }, "the best kernel");
  }

  [[nodiscard]] const std::vector<Tunable>& kernels() const { return kernels_; }
  [[nodiscard]] const std::vector<std::string>& misfits() const { return misfits_; }
  [[nodiscard]] std::string objection() const {
    return kernels_.empty() ? "no template fits (" + join(misfits_, "; ") + ")" : "";
  }

 private:
  void offer(const std::function<Solution()>& load, const std::string& origin) {
    try {
      Tunable kernel(load());
      const Solution& solution = kernel.solution();
      require(track_.language.empty() || track_.language == solution.language(), "it gives {}", solution.language());
      require(device_ == Device::kCuda || !solution.needs_gpu(), "it needs a GPU");
      require(!kernel.knobs().empty(), "it has no `tune:` comment");
      require(kernel.allows(kernel.origin()), "its own values break a `require:` comment");
      const auto is_kin = [&](const Tunable& other) { return other.family() == kernel.family(); };
      if (std::ranges::none_of(kernels_, is_kin)) kernels_.push_back(std::move(kernel));
    } catch (const Error& error) {
      misfits_.push_back(origin + ": " + error.what());
    }
  }

  const Track& track_;
  Device device_;
  std::vector<Tunable> kernels_;
  std::vector<std::string> misfits_;
};

std::vector<Trial> trials_of(const Tunable& kernel, const std::vector<Attempt>& attempts) {
  const std::string family = kernel.family();
  std::vector<Trial> trials;
  for (const Attempt& attempt : attempts) {
    if (attempt.family != family || attempt.stage == stage::kLost) continue;
    if (const std::optional<Point> point = kernel.locate(attempt.point)) {
      trials.push_back({*point, attempt.latency_ms, !attempt.settled()});
    }
  }
  return trials;
}

// Lower goes first: a template that is untried, then the fastest, with a bonus for having had few trials.
double rank_of(const std::vector<Trial>& trials) {
  if (trials.empty()) return -HUGE_VAL;
  double best_ms = 1e9;
  for (const Trial& trial : trials) {
    if (trial.latency_ms > 0) best_ms = std::min(best_ms, trial.latency_ms);
  }
  return std::log(best_ms) - 1 / std::sqrt(static_cast<double>(trials.size()));
}

class SearchWorker : public Worker {
 public:
  explicit SearchWorker(std::uint64_t seed) : seed_(seed) {}

  std::string objection(Run& run, const Track& track, const std::stop_token& stop) override {
    const Shelf shelf(run, track, stop);
    for (const std::string& misfit : shelf.misfits()) {
      // A user's template must not be passed over in silence.
      const bool unsaid = !shelf.kernels().empty() && misfit.starts_with("templates/");
      if (unsaid) run.ledger().log(event_kind::kDecline, track.id, "search", misfit);
    }
    return shelf.objection();
  }

  std::string work(const Turn& turn) override {
    const Shelf shelf(turn.run, turn.track, turn.stop);
    if (shelf.kernels().empty()) return shelf.objection();
    // Another worker may have taken the same point a moment ago. Its attempt is in the ledger now, so choose again.
    for (int collisions = 0; collisions < kMaxCollisions; ++collisions) {
      std::optional<Solution> solution = next_candidate(turn, shelf);
      if (!solution) return "every allowed setting of its templates has been tried";
      const std::optional<Turn::Result> result = turn.submit(std::move(*solution), "");
      if (!result || !result->repeat) break;
    }
    return "";
  }

 private:
  static constexpr int kMaxCollisions = 8;

  [[nodiscard]] std::optional<Solution> next_candidate(const Turn& turn, const Shelf& shelf) const {
    const std::vector<Attempt> attempts = turn.run.ledger().attempts_of(turn.track.id);
    std::multimap<double, const Tunable*> ranked;
    for (const Tunable& kernel : shelf.kernels()) ranked.emplace(rank_of(trials_of(kernel, attempts)), &kernel);
    for (const auto& [rank, kernel] : ranked) {
      const std::uint64_t seed = (seed_ << 32U) + static_cast<std::uint64_t>(turn.worker.decision);
      const std::optional<Point> point = propose(*kernel, trials_of(*kernel, attempts), seed);
      if (!point) continue;
      Solution solution = kernel->at(*point);
      solution.description = solution.entry_file + " " + kernel->describe(*point);
      return solution;
    }
    return std::nullopt;
  }

  std::uint64_t seed_;
};

}  // namespace

std::unique_ptr<Worker> make_search_worker(const TeamConfig& team) { return std::make_unique<SearchWorker>(team.seed); }

}  // namespace wd::forge
