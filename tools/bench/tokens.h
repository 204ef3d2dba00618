#pragma once

#include <cstdint>
#include <vector>

#include "bench/layer_pool.h"
#include "bench/routing.h"

namespace wd::bench {

struct Token {
  std::vector<uint16_t> x;  // BF16
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

// Where the layers have a router, x is tilted towards the rows of the experts drawn, so that the router chooses them
// too.
class TokenSource {
 public:
  TokenSource(const LayerPool& pool, Routing routing, uint64_t seed);

  // The same arguments always give the same token.
  [[nodiscard]] Token token(int call, int index) const;

 private:
  const LayerPool* pool_;
  RoutingSource routing_;
  std::vector<uint16_t> noise_;  // each x is a window of it: fresh values would take seconds in a large batch
};

}  // namespace wd::bench
