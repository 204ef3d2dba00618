#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "bench/layer_pool.h"
#include "bench/tokens.h"
#include "bench/workload.h"

namespace wd::bench {

constexpr double kMaxRelativeError = 3e-3;
constexpr double kMinCosine = 0.999996;

struct Accuracy {
  double relative_l2;
  double cosine;

  [[nodiscard]] bool passes() const { return relative_l2 <= kMaxRelativeError && cosine > kMinCosine; }
};

// Replaces the token's routing with the router's. False for a near-tie, which FP32 may settle the other way.
bool route_exactly(const wd_router& router, Token& token);

// The float64 result for token 0 of the first few calls. Those tokens are in every workload that the source gives for
// as many calls, so one reference serves all batch sizes and kernels.
class ErrorCheck {
 public:
  ErrorCheck(const LayerPool& pool, const TokenSource& source, int calls);

  // Both figures are NaN if any output, sampled or not, is not finite.
  [[nodiscard]] Accuracy of(const Workload& workload) const;

 private:
  struct Sample {
    int call;
    Token token;
    std::vector<double> y;
  };

  void compute(const LayerPool& pool);

  std::vector<Sample> samples_;
};

}  // namespace wd::bench
