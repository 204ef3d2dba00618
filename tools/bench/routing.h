#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "measure/random.h"

namespace wd::bench {

enum class Routing : uint8_t { kUniform, kSkewed };

constexpr const char* routing_name(Routing routing) { return routing == Routing::kUniform ? "uniform" : "skewed"; }

// Draws each token's experts without replacement: uniformly, or by Zipf's law with exponent 1 over a shuffled ranking.
class RoutingSource {
 public:
  RoutingSource(int experts, Routing routing, uint64_t seed);

  // Fills one token's slots, which are no more than the experts. The same call and index always give the same values.
  // Returns the token's generator, for the rest of its data.
  measure::Random draw(int call, int index, std::span<int32_t> ids, std::span<float> weights) const;

 private:
  uint64_t seed_;
  std::vector<int32_t> ranking_;
  std::vector<double> cumulative_;
};

}  // namespace wd::bench
