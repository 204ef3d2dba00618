#include "cpu/schedule.h"

#include <algorithm>

namespace wd::cpu {

Span tile_inputs(int count, int tile) {
  static_assert(kMaxTileInputs % kInputGroup == 0);
  const int tiles = ceil_div(count, kMaxTileInputs);
  const int groups = ceil_div(count, kInputGroup);
  return {groups * tile / tiles * kInputGroup, std::min(count, groups * (tile + 1) / tiles * kInputGroup)};
}

// A counting sort, which keeps an expert's pairs in the order of their tokens and slots.
Schedule::Schedule(const ExpertsStep& step, Pair* pairs) : experts_(step.experts.count), pairs_(pairs) {
  const auto for_each_pair = [&](const auto& visit) {
    for (int token = 0; token < step.tokens; ++token) {
      for (int slot = 0; slot < step.top_k; ++slot) {
        const int expert = step.expert_of(token, slot);
        if (expert >= 0) visit(expert, Pair{static_cast<uint16_t>(token), static_cast<uint16_t>(slot)});
      }
    }
  };
  ByExpert counts{};
  for_each_pair([&](int expert, Pair /*pair*/) { ++counts[expert]; });
  first_places_[0] = first_groups_[0] = 0;
  for (int expert = 0; expert < experts_; ++expert) {
    first_places_[expert + 1] = first_places_[expert] + counts[expert];
    first_groups_[expert + 1] = first_groups_[expert] + ceil_div<int>(counts[expert], kMaxTileInputs);
  }
  ByExpert next = first_places_;
  for_each_pair([&](int expert, Pair pair) { pairs[next[expert]++] = pair; });
}

Group Schedule::group(int index) const {
  const uint16_t* starts = first_groups_.data();
  const auto expert = static_cast<int>(std::upper_bound(starts, starts + experts_, index) - starts) - 1;
  const int first = first_places_[expert];
  const Span inputs = tile_inputs(first_places_[expert + 1] - first, index - starts[expert]);
  return {expert, {first + inputs.begin, first + inputs.end}};
}

}  // namespace wd::cpu
