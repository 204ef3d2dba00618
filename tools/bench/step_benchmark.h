// Times a whole decode step against the time to read its bytes.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "bench/benchmark.h"
#include "bench/step_weights.h"

namespace wd::bench {

constexpr int kMaxContext = 1 << 24;

struct StepSettings : Settings {
  std::vector<int> contexts;
  int layers = 0;  // 0: as many as fit
};

struct StepRow {
  StepModel model;
  int layers;
  int tokens;
  int context;
  Variant variant;
  double distinct_experts = 0;  // in a block, a mean over the layers
  double bytes = 0;             // of distinct weights, keys and values
  double milliseconds = 0;
  double spread = 0;
  double floor_milliseconds = 0;
  bool busy = false;             // other processes took the cores while the time or the floor was measured
  std::optional<bool> passed{};  // the logits are finite, and the same as when no launches overlap
};

// Reports a row for each context, token count and variant, as soon as it is measured. The floor reads at
// `bytes_per_second`.
void run_step(measure::Device& device, const StepModel& model, const StepSettings& settings, double bytes_per_second,
              const std::function<void(const StepRow&)>& report);

}  // namespace wd::bench
