// Two passes, each cut by output. In the first a task owns some neurons of one expert, for a group of its pairs. In
// the second a task owns some columns of y, for every token, and visits the experts in rising order. So each chosen
// expert comes from memory once, and a token's sum has an order that depends on its own ids alone.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <span>

#include "cpu/elementwise.h"
#include "cpu/pool.h"
#include "cpu/steps.h"
#include "ops/moe/block.h"

namespace wd::cpu {
namespace {

constexpr int kTasksAThread = 4;  // so that a slow thread holds up little

// Cuts rows into at least `wanted` tiles, if there are enough. Large tiles read longer runs of memory.
class Tiling {
 public:
  Tiling(int rows, int wanted)
      : rows_(rows), height_(round_up(ceil_div(rows, std::max(wanted, ceil_div(rows, kMaxTileRows))), kRowGroup)) {}
  [[nodiscard]] int count() const { return ceil_div(rows_, height_); }
  [[nodiscard]] Span rows(int index) const { return {index * height_, std::min(rows_, (index + 1) * height_)}; }

 private:
  int rows_;
  int height_;
};

struct Passes {
  const ExpertsStep& step;
  const ExpertsScratch& scratch;
  const Kernels& kernels;
  const Schedule schedule{step, scratch.pairs};

  void compute_neurons(Group group, Span rows) const {
    const Experts& experts = step.experts;
    const bool gated = experts.activation.gated();
    const size_t height = rows.end - rows.begin;
    Inputs storage;
    const std::span inputs(storage.data(), group.size());
    for (int i = 0; auto& input : inputs) input = step.x.row<uint16_t>(schedule.pair(group.places.begin + i++).token);
    Dots gate;
    Dots up;
    if (gated)
      kernels.multiply({experts.format, experts.gate, group.expert, rows, inputs, &experts.up, group.expert}, gate);
    kernels.multiply({experts.format, experts.up, group.expert, rows, inputs}, up);
    for (int place = group.places.begin, i = 0; place < group.places.end; ++place, ++i) {
      const auto [token, slot] = schedule.pair(place);
      const float weight = step.input_weight(token, slot);
      const Floats values(up[i].data(), height);
      if (gated) finish(experts.gate, group.expert, rows.begin, weight, {gate[i].data(), height});
      finish(experts.up, group.expert, rows.begin, weight, values);
      activate(experts.activation, gate[i].data(), values);
      store(scratch.neurons, place, rows.begin, values);
    }
  }

  void add_outputs(Group group, int next_expert, Span rows, float* sums) const {
    const Matrix& down = step.experts.down;
    const size_t height = rows.end - rows.begin;
    Inputs storage;
    const std::span inputs(storage.data(), group.size());
    for (int i = 0; auto& input : inputs) input = scratch.neurons.row<uint16_t>(group.places.begin + i++);
    Dots dots;
    kernels.multiply({step.experts.format, down, group.expert, rows, inputs, &down, next_expert}, dots);
    for (int place = group.places.begin, i = 0; place < group.places.end; ++place, ++i) {
      const auto [token, slot] = schedule.pair(place);
      const Floats values(dots[i].data(), height);
      finish(down, group.expert, rows.begin, 1, values);
      add_scaled(step.output_weight(token, slot), values, sums + token * height);
    }
  }

  void compute_outputs(Span rows) const {
    const size_t height = rows.end - rows.begin;
    float* sums = scratch.sums + int64_t{rows.begin} * step.tokens;
    std::fill_n(sums, height * step.tokens, 0.0F);
    for (int group = 0, groups = schedule.groups(); group < groups; ++group) {
      add_outputs(schedule.group(group), schedule.group(std::min(group + 1, groups - 1)).expert, rows, sums);
    }
    for (int token = 0; token < step.tokens; ++token, sums += height) {
      if (step.addend.data != nullptr) add_scaled(1, {step.addend.row<float>(token) + rows.begin, height}, sums);
      store(step.y, token, rows.begin, {sums, height});
    }
  }
};

}  // namespace

ExpertsScratch ExpertsScratch::of(const ExpertsStep& step, Workspace& workspace) {
  return {reinterpret_cast<Pair*>(workspace.take_bytes(step.pairs() * int64_t{sizeof(Pair)})),
          take_neurons(step, workspace),
          reinterpret_cast<float*>(workspace.take(step.tokens, step.experts.hidden, WD_F32).data)};
}

void run_experts(const ExpertsStep& step, const ExpertsScratch& scratch, const Kernels& kernels, int threads) {
  const Passes passes{step, scratch, kernels};
  const int groups = passes.schedule.groups();
  const int tasks = threads * kTasksAThread;
  const Tiling neurons(step.experts.intermediate, ceil_div(tasks, std::max(1, groups)));
  parallel_for(threads, int64_t{groups} * neurons.count(), [&](int64_t task) {
    // An expert's groups take the same rows in turn, which are then still in the cache.
    const Span own = passes.schedule.groups_of(passes.schedule.group(static_cast<int>(task / neurons.count())).expert);
    const std::div_t place =
        std::div(static_cast<int>(task - int64_t{own.begin} * neurons.count()), own.end - own.begin);
    passes.compute_neurons(passes.schedule.group(own.begin + place.rem), neurons.rows(place.quot));
  });
  const Tiling outputs(step.experts.hidden, tasks);
  parallel_for(threads, outputs.count(),
               [&](int64_t task) { passes.compute_outputs(outputs.rows(static_cast<int>(task))); });
}

}  // namespace wd::cpu
