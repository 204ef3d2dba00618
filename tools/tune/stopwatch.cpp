#include "tune/stopwatch.h"

#include <map>
#include <memory>
#include <tuple>
#include <utility>

#include "api/tuning_file.h"
#include "base/numbers.h"
#include "bench/succeed.h"
#include "bench/workload.h"
#include "measure/statistics.h"

namespace wd::tune {
namespace {

constexpr int kLeastCalls = 16;
constexpr int kReplays = 3;
constexpr std::array kRoutings{bench::Routing::kUniform, bench::Routing::kSkewed};

class Trials {
 public:
  Trials(measure::Device& device, wd_device kind, const bench::Model& model)
      : kind_(kind), pool_(device, model, false, 0), repeats_{round_up(kLeastCalls, pool_.layers()), kReplays} {}

  std::optional<Times> time(const Tuning& tuning, int tokens, Tokens which) {
    Times times{};
    for (size_t index = 0; index < times.size(); ++index) {
      Trial& trial = trial_of(tokens, which, kRoutings.at(index));
      try {
        const std::vector<uint16_t>& wanted = outputs_of(trial, tuning.design);
        times[index] = run(*trial.workload, tuning);
        if (trial.workload->outputs() != wanted) return std::nullopt;
      } catch (const bench::Refusal&) {
        return std::nullopt;
      }
    }
    return times;
  }

 private:
  struct Trial {
    std::unique_ptr<bench::Workload> workload;
    std::map<std::optional<Design>, std::vector<uint16_t>> outputs;  // with no launch parameters
  };

  // A call names a design by its kernel, and by one launch parameter.
  double run(const bench::Workload& workload, Tuning tuning) const {
    wd_context context{};
    context.size = sizeof context;
    context.device = kind_;
    if (const std::optional<Design> design = std::exchange(tuning.design, std::nullopt)) {
      constexpr std::array kKernels{WD_KERNEL_SCALAR, WD_KERNEL_TILE, WD_KERNEL_TILE, WD_KERNEL_GROUPED};
      context.kernel = kKernels.at(static_cast<size_t>(*design));
      tuning.ring = design == Design::kRing ? 1 : 0;
    }
    const std::string text = tuning_text(tuning);
    context.tuning = text.c_str();
    workload.poison_outputs();
    return measure::median(pool_.device().time(repeats_, [&](int call) { workload.run(context, call); }));
  }

  const std::vector<uint16_t>& outputs_of(Trial& trial, std::optional<Design> design) const {
    if (!trial.outputs.contains(design)) {
      Tuning plain;
      plain.design = design;
      static_cast<void>(run(*trial.workload, plain));
      trial.outputs[design] = trial.workload->outputs();
    }
    return trial.outputs[design];
  }

  Trial& trial_of(int tokens, Tokens which, bench::Routing routing) {
    Trial& trial = trials_[{tokens, which, routing}];
    if (trial.workload) return trial;
    const bench::TokenSource source(pool_, routing, measure::random_bits(1, static_cast<int>(which)));
    trial.workload = std::make_unique<bench::Workload>(pool_, source, repeats_.calls, tokens);
    return trial;
  }

  wd_device kind_;
  bench::LayerPool pool_;
  measure::Repeats repeats_;
  std::map<std::tuple<int, Tokens, bench::Routing>, Trial> trials_;
};

}  // namespace

Stopwatch stopwatch_for(measure::Device& device, wd_device kind, const bench::Model& model) {
  return [trials = std::make_shared<Trials>(device, kind, model)](const Tuning& tuning, int tokens, Tokens which) {
    return trials->time(tuning, tokens, which);
  };
}

}  // namespace wd::tune
