#include "bench/tokens.h"

#include <algorithm>

namespace wd::bench {
namespace {

// The router's rows have length 1, so this is added to a chosen expert's logit. The others have deviation 1.
constexpr float kTilt = 8;
constexpr size_t kNoiseWindows = size_t{1} << 16;

}  // namespace

TokenSource::TokenSource(const LayerPool& pool, Routing routing, uint64_t seed)
    : pool_(&pool),
      routing_(pool.model().experts.num_experts, routing, seed),
      noise_(kNoiseWindows + pool.model().experts.hidden) {
  measure::Random random(seed);
  for (uint16_t& value : noise_) value = float_to_bf16(random.bell());
}

Token TokenSource::token(int call, int index) const {
  const size_t hidden = pool_->model().experts.hidden;
  const size_t top_k = pool_->model().top_k;
  Token token{.x = {}, .ids = std::vector<int32_t>(top_k), .weights = std::vector<float>(top_k)};
  const uint16_t* window = &noise_[routing_.draw(call, index, token.ids, token.weights).bits() % kNoiseWindows];
  token.x.assign(window, window + hidden);

  if (const wd_router* router = pool_->host_router()) {
    const auto* rows = static_cast<const uint16_t*>(router->weights);
    for (size_t k = 0; k < hidden; ++k) {
      float tilt = 0;
      for (const int32_t id : token.ids) tilt += bf16_to_float(rows[id * hidden + k]);
      token.x[k] = float_to_bf16(bf16_to_float(token.x[k]) + kTilt * tilt);
    }
  }
  return token;
}

}  // namespace wd::bench
