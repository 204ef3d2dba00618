// Two passes, each cut by output. In the first a task owns some neurons of one expert, for every pair that chose it. In
// the second a task owns some columns of y, for every token, and visits the experts in rising order. So each chosen
// expert is read once, and a token's sum has an order that depends on its own ids alone.
#include <algorithm>
#include <array>
#include <span>

#include "cpu/pool.h"
#include "cpu/steps.h"
#include "ops/moe/block.h"

namespace wd::cpu {
namespace {

constexpr int kTasksAThread = 4;  // so that a slow thread holds up little

struct Pair {
  int16_t expert;
  uint8_t token;
  uint8_t slot;
  auto operator<=>(const Pair&) const = default;
};

// Up to kMaxTileInputs pairs with one expert.
using Group = std::span<const Pair>;

class Schedule {
 public:
  explicit Schedule(const ExpertsStep& step) {
    int pairs = 0;
    for (int token = 0; token < step.tokens; ++token) {
      for (int slot = 0; slot < step.top_k; ++slot) {
        const int expert = step.expert_of(token, slot);
        if (expert < 0) continue;
        pairs_[pairs++] = {static_cast<int16_t>(expert), static_cast<uint8_t>(token), static_cast<uint8_t>(slot)};
      }
    }
    std::sort(pairs_.begin(), pairs_.begin() + pairs);
    for (int i = 0; i < pairs; ++i) {
      const bool joins = i > 0 && pairs_[i].expert == pairs_[i - 1].expert && i - starts_[groups_ - 1] < kMaxTileInputs;
      if (!joins) starts_[groups_++] = i;
    }
    starts_[groups_] = pairs;
  }

  [[nodiscard]] int groups() const { return groups_; }
  [[nodiscard]] Group group(int index) const {
    return {pairs_.data() + starts_[index], pairs_.data() + starts_[index + 1]};
  }

 private:
  std::array<Pair, kMaxChunkPairs> pairs_;
  std::array<int, kMaxChunkPairs + 1> starts_;
  int groups_ = 0;
};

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

using Inputs = std::array<const uint16_t*, kMaxTileInputs>;

void compute_neurons(const ExpertsStep& step, const Kernels& kernels, Group group, Span rows) {
  const int expert = group.front().expert;
  const bool gated = step.experts.activation.gated();
  Inputs inputs;
  for (size_t i = 0; i < group.size(); ++i) inputs[i] = step.x.row<uint16_t>(group[i].token);
  Dots gate;
  Dots up;
  if (gated)
    kernels.multiply({step.experts.format, step.experts.gate, expert, rows, {inputs.data(), group.size()}}, gate);
  kernels.multiply({step.experts.format, step.experts.up, expert, rows, {inputs.data(), group.size()}}, up);
  for (size_t i = 0; i < group.size(); ++i) {
    for (int r = 0; r < rows.end - rows.begin; ++r) {
      step.store_neuron(group[i].token, group[i].slot, expert, rows.begin + r, gated ? gate[i][r] : 0, up[i][r]);
    }
  }
}

using Sums = std::array<std::array<float, kMaxTileRows>, kMaxChunkTokens>;

void add_outputs(const ExpertsStep& step, const Kernels& kernels, Group group, Span rows, Sums& sums) {
  const Matrix& down = step.experts.down;
  const int expert = group.front().expert;
  Inputs inputs;
  for (size_t i = 0; i < group.size(); ++i) {
    inputs[i] = step.neurons.row<uint16_t>(int64_t{group[i].token} * step.top_k + group[i].slot);
  }
  Dots dots;
  kernels.multiply({step.experts.format, down, expert, rows, {inputs.data(), group.size()}}, dots);
  const float global_scale = down.global_scale(expert);
  for (size_t i = 0; i < group.size(); ++i) {
    const float weight = step.output_weight(group[i].token, group[i].slot);
    for (int r = 0; r < rows.end - rows.begin; ++r) {
      sums[group[i].token][r] += weight * (dots[i][r] * global_scale + down.bias_at(expert, rows.begin + r));
    }
  }
}

void compute_outputs(const ExpertsStep& step, const Kernels& kernels, const Schedule& schedule, Span rows) {
  Sums sums;
  for (int token = 0; token < step.tokens; ++token) sums[token].fill(0);
  for (int group = 0; group < schedule.groups(); ++group) add_outputs(step, kernels, schedule.group(group), rows, sums);
  for (int token = 0; token < step.tokens; ++token) {
    for (int row = rows.begin; row < rows.end; ++row) step.store_output(token, row, sums[token][row - rows.begin]);
  }
}

}  // namespace

void run_experts(const ExpertsStep& step, const Kernels& kernels, int threads) {
  const Schedule schedule(step);
  const int tasks = threads * kTasksAThread;
  const Tiling neurons(step.experts.intermediate, ceil_div(tasks, std::max(1, schedule.groups())));
  parallel_for(threads, int64_t{schedule.groups()} * neurons.count(), [&](int64_t task) {
    compute_neurons(step, kernels, schedule.group(static_cast<int>(task / neurons.count())),
                    neurons.rows(static_cast<int>(task % neurons.count())));
  });
  const Tiling outputs(step.experts.hidden, tasks);
  parallel_for(threads, outputs.count(),
               [&](int64_t task) { compute_outputs(step, kernels, schedule, outputs.rows(static_cast<int>(task))); });
}

}  // namespace wd::cpu
