#include "bench/step_benchmark.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "bench/step_workload.h"
#include "measure/statistics.h"

namespace wd::bench {
namespace {

constexpr int kGpuSteps = 4;                        // in one graph
constexpr size_t kMostHostBytes = size_t{4} << 30;  // unless more layers are asked for: filling them takes a while

int layers_to_time(const measure::Device& device, const StepModel& model, const StepSettings& settings) {
  const int tokens = std::ranges::max(settings.tokens);
  const auto bytes_of = [&](int layers) {
    // Besides the logits, a token's tensors and workspace take well under 2 MiB.
    const size_t rest = tokens * ((size_t{2} << 20) + sizeof(uint16_t) * model.decoder.vocabulary);
    return StepWeights(model, layers).bytes() + rest +
           StepWorkload::cache_bytes(model.decoder, layers, tokens, std::ranges::max(settings.contexts));
  };
  // Packing takes a BF16 copy of one matrix.
  const size_t spare = sizeof(uint16_t) * model.decoder.vocabulary * model.blocks.experts.hidden;
  const size_t free = device.free_bytes() - std::min(device.free_bytes(), spare);
  const size_t room = settings.device == WD_DEVICE_CPU ? std::min(free / 2, kMostHostBytes) : free / 50 * 49;
  int layers = settings.layers != 0 ? settings.layers : model.decoder.layers;
  while (settings.layers == 0 && layers > 1 && bytes_of(layers) > room) --layers;
  require(bytes_of(layers) <= free, "{} layer(s) of {} and their cache need {} MB, but {} MB are free", layers,
          model.name, bytes_of(layers) / 1000000, free / 1000000);
  return layers;
}

bool is_finite(uint16_t value) { return std::isfinite(bf16_to_float(value)); }

}  // namespace

void run_step(measure::Device& device, const StepModel& model, const StepSettings& settings, double bytes_per_second,
              const std::function<void(const StepRow&)>& report) {
  const int layers = layers_to_time(device, model, settings);
  StepWeights weights(model, layers);
  weights.fill(device, settings.seed, settings.weights_file.empty() ? Sample{} : read_sample(settings.weights_file));
  const measure::Repeats repeats{settings.device == WD_DEVICE_CUDA ? kGpuSteps : 1, settings.repeats.replays};
  for (const int length : settings.contexts) {
    for (const int tokens : settings.tokens) {
      const StepWorkload workload(device, weights, tokens, length, measure::random_bits(~settings.seed, 0));
      for (const Variant& variant : settings.variants) {
        wd_context context = context_of(settings, variant);
        context.overlap_launch = 1;
        device.was_busy();  // what came before does not matter
        const std::vector<double> times = device.time(repeats, [&](int) { workload.run(context); });
        StepRow row{model, layers, tokens, length, variant};
        row.busy = device.was_busy();
        row.distinct_experts = workload.distinct_experts();
        row.bytes = weights.bytes_read(row.distinct_experts) +
                    static_cast<double>(StepWorkload::cache_bytes(model.decoder, layers, tokens, length));
        row.milliseconds = measure::median(times) / 1e3;
        row.spread = measure::relative_spread(times);
        row.floor_milliseconds = 1e3 * row.bytes / bytes_per_second;
        if (settings.check) {
          const std::vector<uint16_t> timed = workload.logits();
          context.overlap_launch = 0;
          workload.run(context);
          row.passed = std::ranges::all_of(timed, is_finite) && timed == workload.logits();
        }
        report(row);
      }
    }
  }
}

}  // namespace wd::bench
