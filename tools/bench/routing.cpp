#include "bench/routing.h"

#include <algorithm>

namespace wd::bench {

RoutingSource::RoutingSource(int experts, Routing routing, uint64_t seed) : seed_(seed) {
  measure::Random random(~seed);
  double total = 0;
  for (int rank = 0; rank < experts; ++rank) {
    total += routing == Routing::kSkewed ? 1.0 / (rank + 1) : 1.0;
    cumulative_.push_back(total);
    ranking_.push_back(rank);
    std::swap(ranking_.back(), ranking_[random.bits() % ranking_.size()]);
  }
}

measure::Random RoutingSource::draw(int call, int index, std::span<int32_t> ids, std::span<float> weights) const {
  measure::Random random(measure::random_bits(measure::random_bits(seed_, call), index));
  for (auto slot = ids.begin(); slot != ids.end();) {
    const auto rank = std::ranges::lower_bound(cumulative_, random.uniform() * cumulative_.back());
    *slot = ranking_[rank - cumulative_.begin()];
    if (std::find(ids.begin(), slot, *slot) == slot) ++slot;
  }
  for (float& weight : weights) weight = static_cast<float>((0.5 + random.uniform()) / static_cast<double>(ids.size()));
  return random;
}

}  // namespace wd::bench
