#pragma once

#include <cstdint>
#include <vector>

#include "bench/layer_pool.h"

namespace wd::bench {

enum class Routing : uint8_t { kUniform, kSkewed };

constexpr const char* routing_name(Routing routing) { return routing == Routing::kUniform ? "uniform" : "skewed"; }

struct Token {
  std::vector<uint16_t> x;  // BF16
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

// Draws each token's experts without replacement: uniformly, or by Zipf's law with exponent 1 over a shuffled ranking.
// Where the layers have a router, x is tilted towards those experts' rows, so that the router chooses them too.
class TokenSource {
 public:
  TokenSource(const LayerPool& pool, Routing routing, uint64_t seed);

  // The same arguments always give the same token.
  [[nodiscard]] Token token(int call, int index) const;

 private:
  [[nodiscard]] std::vector<int32_t> draw_ids(measure::Random& random) const;

  const LayerPool* pool_;
  uint64_t seed_;
  std::vector<int32_t> ranking_;
  std::vector<double> cumulative_;
};

}  // namespace wd::bench
