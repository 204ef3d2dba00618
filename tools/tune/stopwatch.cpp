#include "tune/stopwatch.h"

#include <map>
#include <memory>
#include <tuple>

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

class Course {
 public:
  Course(measure::Device& device, wd_device kind, const bench::Model& model)
      : kind_(kind), pool_(device, model, false, 0), repeats_{round_up(kLeastCalls, pool_.layers()), kReplays} {}

  std::optional<Times> time(const Tuning& tuning, int tokens, Tokens which) {
    Times times{};
    for (size_t index = 0; index < times.size(); ++index) {
      const Lane& lane = lane_of(tokens, which, kRoutings.at(index));
      try {
        times[index] = run(*lane.workload, tuning);
      } catch (const bench::Refusal&) {
        return std::nullopt;
      }
      if (lane.workload->outputs() != lane.planner_outputs) return std::nullopt;
    }
    return times;
  }

 private:
  struct Lane {
    std::unique_ptr<bench::Workload> workload;
    std::vector<uint16_t> planner_outputs;
  };

  double run(const bench::Workload& workload, const Tuning& tuning) const {
    const std::string text = tuning_text(tuning);
    wd_context context{};
    context.size = sizeof context;
    context.device = kind_;
    context.tuning = text.c_str();
    workload.poison_outputs();
    return measure::median(pool_.device().time(repeats_, [&](int call) { workload.run(context, call); }));
  }

  const Lane& lane_of(int tokens, Tokens which, bench::Routing routing) {
    Lane& lane = lanes_[{tokens, which, routing}];
    if (lane.workload) return lane;
    const bench::TokenSource source(pool_, routing, measure::random_bits(1, static_cast<int>(which)));
    lane.workload = std::make_unique<bench::Workload>(pool_, source, repeats_.calls, tokens);
    static_cast<void>(run(*lane.workload, {}));
    lane.planner_outputs = lane.workload->outputs();
    return lane;
  }

  wd_device kind_;
  bench::LayerPool pool_;
  measure::Repeats repeats_;
  std::map<std::tuple<int, Tokens, bench::Routing>, Lane> lanes_;
};

}  // namespace

Stopwatch stopwatch_for(measure::Device& device, wd_device kind, const bench::Model& model) {
  return [course = std::make_shared<Course>(device, kind, model)](const Tuning& tuning, int tokens, Tokens which) {
    return course->time(tuning, tokens, which);
  };
}

}  // namespace wd::tune
