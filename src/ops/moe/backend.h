#pragma once

#include <optional>

#include "ops/moe/views.h"

namespace wd {

// From x to ids and routing weights. The shared expert's gate reads the same x, so it comes along.
struct RouteStep {
  LinearStep logits;  // its output is scratch, which a back end need not write
  SelectStep choice;
  std::optional<LinearStep> gate;
  Rows partial_sums;  // scratch, F32, as RouterSplit lays it out
};

// Runs steps in the order given. A back end lives for one call.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual void convert(const ConvertStep& step) = 0;
  virtual void linear(const LinearStep& step) = 0;
  virtual void select(const SelectStep& step) = 0;
  virtual void experts(const ExpertsStep& step) = 0;

  virtual void route(const RouteStep& step) {
    linear(step.logits);
    select(step.choice);
    if (step.gate) linear(*step.gate);
  }
};

}  // namespace wd
