#include "tune/search.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <string>

#include "api/tuning_file.h"
#include "base/error.h"
#include "measure/statistics.h"

namespace wd::tune {
namespace {

constexpr int kEveryValueUpTo = 8;
constexpr int kMostPasses = 3;
constexpr int kFinalRounds = 3;
constexpr double kNoise = 1.004;     // a smaller ratio of two times means nothing
constexpr double kLeastGain = 1.01;  // that is worth an entry

double mean_of(const Times& times) { return std::sqrt(times[0] * times[1]); }

// One knob at a time, from the best start.
class Descent {
 public:
  Descent(const Stopwatch& stopwatch, int tokens) : stopwatch_(&stopwatch), tokens_(tokens) {}

  Tuning run(const Space& space) {
    for (const Tuning& start : space.starts) take_if_faster(start);
    for (const Design design : space.designs) {
      Tuning changed = best_;
      changed.design = design;
      take_if_faster(changed);
    }
    for (int pass = 0; pass < kMostPasses && improve(space.knobs); ++pass) {
    }
    drop_idle_knobs();
    return best_;
  }

 private:
  double time_of(const Tuning& tuning) {
    const auto [known, is_new] = times_.try_emplace(tuning_text(tuning), std::numeric_limits<double>::infinity());
    if (!is_new) return known->second;
    if (const std::optional<Times> times = (*stopwatch_)(tuning, tokens_, Tokens::kSearch))
      known->second = mean_of(*times);
    return known->second;
  }

  bool take_if_faster(const Tuning& tuning) {
    const bool faster = time_of(tuning) * kNoise < time_of(best_);
    if (faster) best_ = tuning;
    return faster;
  }

  bool improve(std::span<const Knob> knobs) {
    bool improved = false;
    for (const Knob& knob : knobs) {
      for (const int value : values_of(knob)) {
        Tuning changed = best_;
        changed.*knob.field = value;
        improved = take_if_faster(changed) || improved;
      }
    }
    return improved;
  }

  // What an entry leaves to the planner keeps up with later versions of it.
  void drop_idle_knobs() {
    const double limit = time_of(best_) * kNoise;
    Tuning by_rule = best_;
    by_rule.design.reset();
    if (time_of(by_rule) <= limit) best_ = by_rule;
    for (const Knob& knob : tuning_knobs()) {
      Tuning without = best_;
      (without.*knob.field).reset();
      if (time_of(without) <= limit) best_ = without;
    }
  }

  const Stopwatch* stopwatch_;
  int tokens_;
  Tuning best_;
  std::map<std::string, double> times_;
};

struct Final {
  Times planner;
  Times tuned;

  [[nodiscard]] bool never_slower() const { return tuned[0] <= planner[0] * kNoise && tuned[1] <= planner[1] * kNoise; }
};

Times medians_of(const std::vector<Times>& rounds) {
  Times medians{};
  for (size_t routing = 0; routing < medians.size(); ++routing) {
    std::vector<double> times(rounds.size());
    std::ranges::transform(rounds, times.begin(), [&](const Times& round) { return round[routing]; });
    medians[routing] = measure::median(times);
  }
  return medians;
}

// The two take turns, so that a drifting clock favours neither.
Final final_of(const Tuning& tuning, int tokens, const Stopwatch& stopwatch) {
  constexpr double kNever = std::numeric_limits<double>::infinity();
  std::vector<Times> planner;
  std::vector<Times> tuned;
  bool always_ran = true;
  for (int round = 0; round < kFinalRounds; ++round) {
    const std::optional<Times> plain = stopwatch({}, tokens, Tokens::kFresh);
    if (!plain) fail(ErrorKind::kDevice, "at {} tokens, the planner's own choices gave two different outputs", tokens);
    planner.push_back(*plain);
    const std::optional<Times> times = stopwatch(tuning, tokens, Tokens::kFresh);
    always_ran = always_ran && times.has_value();
    tuned.push_back(times.value_or(Times{}));
  }
  return {medians_of(planner), always_ran ? medians_of(tuned) : Times{kNever, kNever}};
}

}  // namespace

std::vector<int> values_of(const Knob& knob) {
  std::vector<int> values{knob.lowest};
  if (knob.highest - knob.lowest <= kEveryValueUpTo) {
    while (values.back() < knob.highest) values.push_back(values.back() + 1);
    return values;
  }
  // Powers of two, and the sizes halfway between them.
  std::vector<int> between;
  for (int power = 1; power < knob.highest; power *= 2) {
    for (const int value : {power, power + power / 2}) {
      const bool is_new = value > (between.empty() ? knob.lowest : between.back());
      if (is_new && value < knob.highest) between.push_back(value);
    }
  }
  const size_t stride = (between.size() + kEveryValueUpTo - 1) / kEveryValueUpTo;
  for (size_t index = 0; index < between.size(); ++index) {
    if ((between.size() - index) % stride == 0) values.push_back(between[index]);
  }
  values.push_back(knob.highest);
  return values;
}

Finding search(const Space& space, int fewest_tokens, int most_tokens, const Stopwatch& stopwatch) {
  const Tuning best = Descent(stopwatch, most_tokens).run(space);
  const Final result = final_of(best, most_tokens, stopwatch);
  const double planner = mean_of(result.planner);
  const bool wins =
      !tuning_text(best).empty() && result.never_slower() && mean_of(result.tuned) * kLeastGain <= planner;
  if (!wins) return {fewest_tokens, most_tokens, std::nullopt, planner, planner};
  const bool holds_below = fewest_tokens == most_tokens || final_of(best, fewest_tokens, stopwatch).never_slower();
  return {holds_below ? fewest_tokens : most_tokens, most_tokens, best, planner, mean_of(result.tuned)};
}

}  // namespace wd::tune
