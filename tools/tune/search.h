// Finds the design and launch parameters for one batch size. It sees the GPU only through a Stopwatch.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "cuda/experts/tuning.h"

namespace wd::tune {

// The search must not be judged on the tokens that it has seen.
enum class Tokens : std::uint8_t { kSearch, kFresh };

using Times = std::array<double, 2>;  // microseconds, under uniform and under skewed routing

// Empty if the library refuses the tuning, or if its launch parameters change a bit of its design's output.
using Stopwatch = std::function<std::optional<Times>(const Tuning& tuning, int tokens, Tokens which)>;

struct Space {
  std::vector<Knob> knobs;        // those to vary
  std::vector<Tuning> starts;     // to try first
  std::vector<Design> designs{};  // to try in place of the planner's
};

struct Finding {
  int fewest_tokens;
  int most_tokens;
  std::optional<Tuning> tuning;  // empty if the planner's own choices were not beaten
  double planner_microseconds;
  double microseconds;
};

// Every value of a narrow knob. Of a wide one, its ends and about eight values between, at equal ratios.
std::vector<int> values_of(const Knob& knob);

// Searches at `most_tokens`. The finding covers batches down to `fewest_tokens` if it also holds there.
Finding search(const Space& space, int fewest_tokens, int most_tokens, const Stopwatch& stopwatch);

}  // namespace wd::tune
