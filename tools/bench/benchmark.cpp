#include "bench/benchmark.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <thread>

#include "bench/router_workload.h"
#include "bench/succeed.h"
#include "bench/workload.h"
#include "measure/floor.h"
#include "measure/statistics.h"

namespace wd::bench {

wd_context context_of(const Settings& settings, const Variant& variant) {
  wd_context context{};
  context.size = sizeof context;
  context.device = settings.device;
  context.kernel = variant.kernel;
  context.threads = settings.threads;
  context.overlap_launch = settings.overlap_launch ? 1 : 0;
  context.batch_invariant = variant.batch_invariant ? 1 : 0;
  context.tuning = variant.tuning.empty() ? nullptr : variant.tuning.c_str();
  return context;
}

namespace {

template <class Pool>
class Timer {
 public:
  Timer(const Pool& pool, const Settings& settings)
      : pool_(&pool), settings_(&settings), repeats_{calls_for(1), settings.repeats.replays} {
    // For some milliseconds after a large pool gives way to the next, a GPU's memory is about 15% slower.
    if (settings.device == WD_DEVICE_CUDA) std::this_thread::sleep_for(std::chrono::milliseconds(200));
  }

  [[nodiscard]] int calls_for(int tokens) const {
    return round_up(least_calls(settings_->repeats, tokens), pool_->layers());
  }
  void set_calls(int calls) { repeats_.calls = calls; }

  [[nodiscard]] std::vector<double> times_of(const std::function<void(int)>& call) const {
    pool_->device().was_busy();  // what came before does not matter
    return pool_->device().time(repeats_, call);
  }

  Timing against_floor(const std::vector<double>& times, double bytes) {
    const bool busy_for_times = pool_->device().was_busy();
    const double floor = floor_of(static_cast<size_t>(bytes));
    const bool busy_for_floor = pool_->device().was_busy();
    if (busy_for_floor) floors_.clear();  // so that no later row takes it
    return {.microseconds = measure::median(times),
            .spread = measure::relative_spread(times),
            .floor_microseconds = floor,
            .bytes = bytes,
            .calls = repeats_.calls,
            .layers = pool_->layers(),
            .cold = pool_->cold(),
            .busy = busy_for_times || busy_for_floor};
  }

 private:
  double floor_of(size_t bytes) {
    if (floors_.contains(bytes)) return floors_[bytes];
    measure::Device& device = pool_->device();
    std::span<const uint8_t> memory = pool_->memory();
    // Exception lists lie outside the pool, so a call on all of a lone layer's packed experts reads more than it holds.
    measure::Memory larger(nullptr, nullptr);
    if (bytes > memory.size()) {
      larger = device.allocate(bytes);
      for (size_t done = 0; done < bytes; done += memory.size()) {
        device.copy(larger.get() + done, memory.data(), std::min(memory.size(), bytes - done));
      }
      memory = {larger.get(), bytes};
    }
    return floors_[bytes] = measure::read_floor(device, memory, bytes, repeats_, settings_->overlap_launch);
  }

  const Pool* pool_;
  const Settings* settings_;
  measure::Repeats repeats_;
  std::map<size_t, double> floors_;
};

void run_router(measure::Device& device, const Layer& layer, const Settings& settings,
                const std::function<void(const Row&)>& report) {
  const RouterPool pool(device, layer.model, settings.seed);
  Timer timer(pool, settings);
  for (const int tokens : settings.tokens) {
    const RouterWorkload workload(pool, tokens, token_seed(settings.seed));
    for (const Variant& variant : settings.variants) {
      const wd_context context = context_of(settings, variant);
      Row row{layer, Routing::kUniform, tokens, variant, {}, {}, {}};
      try {
        workload.poison_outputs();
        row.timing = timer.against_floor(timer.times_of([&](int call) { workload.run(context, call); }),
                                         static_cast<double>(pool.bytes_read()));
        if (settings.check) row.accuracy = workload.accuracy();
      } catch (const Refusal& refusal) {
        row.refusal = refusal.what();
      }
      report(row);
    }
  }
}

}  // namespace

void check_sizes(const Model& model) {
  wd_block block{};
  block.size = sizeof block;
  block.experts = &model.experts;
  size_t bytes = 0;
  succeed(wd_workspace_bytes(&block, 1, model.top_k, &bytes));
  require(model.top_k <= model.experts.num_experts, "top-k is {}, but there are {} experts", model.top_k,
          model.experts.num_experts);
}

void run(measure::Device& device, const Layer& layer, const Settings& settings,
         const std::function<void(const Row&)>& report) {
  check_sizes(layer.model);
  if (settings.router_alone) {
    run_router(device, layer, settings, report);
    return;
  }
  const Sample sample = settings.weights_file.empty() ? Sample{} : read_sample(settings.weights_file);
  const LayerPool pool(device, layer.model, settings.whole_block, settings.seed, sample);
  Timer timer(pool, settings);
  for (const Routing routing : settings.routings) {
    const TokenSource source(pool, routing, token_seed(settings.seed));
    std::optional<ErrorCheck> check;
    if (settings.check) check.emplace(pool, source, timer.calls_for(1));
    for (const int tokens : settings.tokens) {
      const Workload workload(pool, source, timer.calls_for(tokens), tokens);
      timer.set_calls(workload.calls());
      for (const Variant& variant : settings.variants) {
        const wd_context context = context_of(settings, variant);
        Row row{layer, routing, tokens, variant, {}, {}, {}};
        try {
          row.plan = workload.plan(context);
          workload.poison_outputs();
          const std::vector<double> times = timer.times_of([&](int call) { workload.run(context, call); });
          Timing timing = timer.against_floor(times, pool.bytes_read(workload.distinct_experts()));
          if (check) row.accuracy = check->of(workload);
          if (settings.whole_block) {
            const auto supplied = timer.times_of([&](int call) { workload.run_without_router(context, call); });
            timing.router_microseconds = timing.microseconds - measure::median(supplied);
            timing.busy |= device.was_busy();
          }
          row.timing = timing;
        } catch (const Refusal& refusal) {
          row.refusal = refusal.what();
        }
        report(row);
      }
    }
  }
}

bool succeeded(const std::vector<Row>& rows) {
  const auto acceptable = [](const Row& row) {
    return row.timing ? !row.accuracy || row.accuracy->passes() : !row.variant.tuning.empty();
  };
  return std::ranges::all_of(rows, acceptable) &&
         std::ranges::any_of(rows, [](const Row& row) { return row.timing.has_value(); });
}

}  // namespace wd::bench
