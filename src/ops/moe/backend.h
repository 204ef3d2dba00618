#pragma once

#include <optional>

#include "ops/moe/views.h"
#include "ops/workspace.h"

namespace wd {

// From x to ids and routing weights. The shared expert's gate reads the same x, so it comes along.
struct RouteStep {
  LinearStep logits;  // its output is scratch, which a back end need not write
  SelectStep choice;
  std::optional<LinearStep> gate;
};

// Runs steps in the order given. A back end lives for one call, and takes what scratch it needs from the workspace.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual void convert(const ConvertStep& step) = 0;
  virtual void linear(const LinearStep& step) = 0;
  virtual void select(const SelectStep& step) = 0;

  // The shared expert's y is the routed ones' addend. Nothing else reads it, so it need not be written.
  virtual void experts(const ExpertsStep& routed, const std::optional<ExpertsStep>& shared, Workspace& workspace) = 0;

  virtual void route(const RouteStep& step, Workspace& /*workspace*/) {
    linear(step.logits);
    select(step.choice);
    if (step.gate) linear(*step.gate);
  }
};

}  // namespace wd
