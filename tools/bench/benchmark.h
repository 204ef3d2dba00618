// Times one layer against the read floor, with its weights cold, and checks the timed outputs.
#pragma once

#include <warpdecode/warpdecode.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bench/error_check.h"
#include "bench/presets.h"
#include "bench/tokens.h"
#include "measure/device.h"

namespace wd::bench {

constexpr int kMaxTokens = 16384;
constexpr measure::Repeats kGpuRepeats{.calls = 16, .replays = 7};

// The calls of one replay, before they are rounded up to whole rounds of the layers. Many calls hide the cost of
// starting a replay, which a large batch does by itself.
constexpr int least_calls(measure::Repeats repeats, int tokens) {
  return std::min(repeats.calls, std::max(4, 1024 / tokens));
}

inline uint64_t token_seed(uint64_t seed) { return measure::random_bits(~seed, 0); }

struct Layer {
  std::string name;
  Model model;
};

struct Variant {
  wd_kernel kernel = WD_KERNEL_AUTO;
  std::string tuning;
  bool batch_invariant = false;
};

struct Settings {
  wd_device device = WD_DEVICE_CPU;
  int threads = 0;
  std::vector<int> tokens;
  std::vector<Routing> routings{Routing::kUniform};
  std::vector<Variant> variants{Variant{}};
  measure::Repeats repeats = kGpuRepeats;
  bool whole_block = false;
  bool router_alone = false;
  bool overlap_launch = false;
  bool check = true;
  uint64_t seed = 0;
  std::string weights_file;  // packed BF16 repeats these weights, in place of Gaussian ones
};

struct Timing {
  double microseconds;
  double spread;
  double floor_microseconds;
  double bytes;  // of distinct weights, a mean over the calls
  int calls;
  int layers;
  bool cold;
  std::optional<double> router_microseconds{};  // what a whole block takes beyond one that is given its routing
  bool busy = false;  // other processes took the cores while the time or the floor was measured
};

struct Row {
  Layer layer;
  Routing routing;
  int tokens;
  Variant variant;
  std::optional<Timing> timing;  // absent if the library refused the call
  std::string refusal;
  std::optional<Accuracy> accuracy;
  wd_plan plan{};
};

// With no stream and no workspace.
wd_context context_of(const Settings& settings, const Variant& variant);

// Throws for sizes that the library does not take.
void check_sizes(const Model& model);

// Reports a row for each routing, token count and variant, as soon as it is measured.
void run(measure::Device& device, const Layer& layer, const Settings& settings,
         const std::function<void(const Row&)>& report);

// A refused tuning is an answer, unless nothing ran at all. Any other refusal, or too large an error, is a failure.
bool succeeded(const std::vector<Row>& rows);

}  // namespace wd::bench
