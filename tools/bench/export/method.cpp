// The benchmark's shapes, routing, limits and read floor, for bench/peers, which loads this module from Python.
#include <fmt/core.h>

#include <exception>

#include "bench/benchmark.h"
#include "measure/floor.h"

#define WD_BENCH_EXPORT extern "C" __attribute__((visibility("default")))

namespace wd::bench {
namespace {

std::string description() {
  std::string shapes;
  for (const std::string& name : preset_names()) {
    const Model model = find_preset(name).value_or(Model{});
    shapes += fmt::format(R"({}"{}": [{}, {}, {}, {}])", shapes.empty() ? "" : ", ", name, model.experts.hidden,
                          model.experts.intermediate, model.experts.num_experts, model.top_k);
  }
  return fmt::format(R"({{"shapes": {{{}}}, "replays": {}, "cold_cache_multiple": {}, "max_tokens": {}, )"
                     R"("max_relative_error": {}, "min_cosine": {}}})",
                     shapes, kGpuRepeats.replays, measure::kColdCacheMultiple, kMaxTokens, kMaxRelativeError,
                     kMinCosine);
}

}  // namespace

// JSON. A shape is its hidden size, intermediate size, experts and top-k.
WD_BENCH_EXPORT const char* wd_bench_description() {
  static const std::string text = description();
  return text.c_str();
}

WD_BENCH_EXPORT int wd_bench_least_calls(int tokens) { return least_calls(kGpuRepeats, tokens); }

// One call's [tokens, top_k] ids and weights, as `warpdecode bench` draws them by default. top_k is at most `experts`.
WD_BENCH_EXPORT void wd_bench_routing(int experts, int top_k, bool skewed, int call, int tokens, int32_t* ids,
                                      float* weights) {
  const RoutingSource source(experts, skewed ? Routing::kSkewed : Routing::kUniform, token_seed(0));
  const size_t slots = top_k;
  for (int index = 0; index < tokens; ++index) {
    source.draw(call, index, {ids + index * slots, slots}, {weights + index * slots, slots});
  }
}

// Microseconds to read `bytes` of the caller's GPU memory, or -1 after a message on stderr.
WD_BENCH_EXPORT double wd_bench_floor(const uint8_t* pool, size_t pool_bytes, size_t bytes, int calls) {
  try {
    return measure::read_floor(*measure::open_cuda(), {pool, pool_bytes}, bytes, {calls, kGpuRepeats.replays});
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return -1;
  }
}

}  // namespace wd::bench
