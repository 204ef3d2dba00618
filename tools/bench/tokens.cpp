#include "bench/tokens.h"

#include <algorithm>

namespace wd::bench {
namespace {

// The router's rows have length 1, so this is added to a chosen expert's logit. The others have deviation 1.
constexpr float kTilt = 8;

}  // namespace

TokenSource::TokenSource(const LayerPool& pool, Routing routing, uint64_t seed) : pool_(&pool), seed_(seed) {
  measure::Random random(~seed);
  double total = 0;
  for (int rank = 0; rank < pool.model().experts.num_experts; ++rank) {
    total += routing == Routing::kSkewed ? 1.0 / (rank + 1) : 1.0;
    cumulative_.push_back(total);
    ranking_.push_back(rank);
    std::swap(ranking_.back(), ranking_[random.bits() % ranking_.size()]);
  }
}

std::vector<int32_t> TokenSource::draw_ids(measure::Random& random) const {
  std::vector<int32_t> ids;
  while (std::ssize(ids) < pool_->model().top_k) {
    const auto rank = std::ranges::lower_bound(cumulative_, random.uniform() * cumulative_.back());
    const int32_t id = ranking_[rank - cumulative_.begin()];
    if (std::ranges::find(ids, id) == ids.end()) ids.push_back(id);
  }
  return ids;
}

Token TokenSource::token(int call, int index) const {
  measure::Random random(measure::random_bits(measure::random_bits(seed_, call), index));
  const size_t hidden = pool_->model().experts.hidden;
  Token token{.x = std::vector<uint16_t>(hidden), .ids = draw_ids(random), .weights = {}};
  token.weights.resize(token.ids.size());
  for (float& weight : token.weights) weight = static_cast<float>((0.5 + random.uniform()) / pool_->model().top_k);

  std::vector<float> x(hidden);
  for (float& value : x) value = random.bell();
  if (const wd_router* router = pool_->host_router()) {
    for (const int32_t id : token.ids) {
      const uint16_t* row = static_cast<const uint16_t*>(router->weights) + id * hidden;
      for (size_t k = 0; k < hidden; ++k) x[k] += kTilt * bf16_to_float(row[k]);
    }
  }
  std::ranges::transform(x, token.x.begin(), float_to_bf16);
  return token;
}

}  // namespace wd::bench
