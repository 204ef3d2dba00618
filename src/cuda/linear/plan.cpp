#include "cuda/linear/plan.h"

#include <algorithm>

#include "format/formats.h"

namespace wd {
namespace {

constexpr int kMostLogits = 512;
constexpr int kReservedBytes = 1024;  // of shared memory, for each block

void cut_rows(LinearPlan& plan, const Linear& linear, int panel_tiles) {
  const int panel_outputs = panel_tiles * (linear.gated() ? kTileRows / 2 : kTileRows);
  const int matrices = linear.activated ? 1 : linear.count;
  plan.panel_tiles = panel_tiles;
  for (int i = 0, panels = 0; i < kMaxMatrices; ++i) {
    if (i < matrices) panels += ceil_div(linear.matrices[i].rows, panel_outputs);
    plan.panel_ends[i] = panels;
  }
}

void lay_out(LinearPlan& plan, int depth, int bits) {
  plan.depth = depth;
  plan.facts = depth * plan.panel_tiles * plan.summing_warps * stage_bytes(bits);
  plan.shared_bytes = plan.facts + plan.panel_tiles * kTileRows * static_cast<int>(sizeof(RowFacts));
}

}  // namespace

bool is_like_logits(const LinearCall& call) {
  const auto& [linear, input, output] = call;
  const bool only_norms =
      input.gain.data != nullptr && input.addend.data == nullptr && input.sum.data == nullptr && input.x_scale == 1;
  const bool only_multiplies = linear.count == 1 && !linear.activated && output.residual.data == nullptr;
  return only_norms && only_multiplies && linear.format == WD_FORMAT_BF16 && rows_are_wide(linear.matrices[0], 16) &&
         linear.outputs() <= kMostLogits && input.width <= kWidestLogitsRow;
}

LinearPlan plan_linear(const LinearCall& call, const GpuFacts& gpu) {
  const Linear& linear = call.linear;
  const FormatInfo& format = format_info(linear.format);
  const auto tokens = static_cast<int>(call.input.tokens);
  LinearPlan plan{};
  plan.wide = std::all_of(linear.matrices, linear.matrices + linear.count,
                          [&](const Matrix& matrix) { return rows_are_wide(matrix, format.bits); });
  plan.stages = ceil_div(call.input.width, stage_columns(format.bits));
  cut_rows(plan, linear, 1);
  const int tiles = plan.panels();
  plan.summing_warps = ceil_div(plan.stages, ceil_div(plan.stages, kMostLinearWarps));

  // A small matrix leaves multiprocessors idle, and smaller groups of tokens put them to work.
  const int few_groups = ceil_div(tokens, kFewTokens);
  const bool many = few_groups > 1 && few_groups * tiles > gpu.multiprocessors;
  plan.groups = FastDivisor::of(many ? ceil_div(tokens, kManyTokens) : few_groups);
  plan.group_tokens = ceil_div(tokens, plan.groups.divisor);
  plan.warps =
      std::max(plan.summing_warps,
               many ? kMostLinearWarps : kMostLinearWarps / 2);  // a thread has one output of a tile, or with many two

  if (2 * tiles * plan.groups.divisor > gpu.multiprocessors) {
    cut_rows(plan, linear, most_panel_tiles(many, format.span != 0 && !format.exceptions));
    lay_out(plan, 1, format.bits);
    if (plan.shared_bytes > gpu.shared_bytes_per_block) cut_rows(plan, linear, 1);
  }

  // As much as possible is asked for before the wait, but not so much that blocks have to take turns.
  const int blocks_each = ceil_div(plan.panels() * plan.groups.divisor, gpu.multiprocessors);
  const int side_by_side = std::min(blocks_each, resident_linear_warps(many) / plan.warps);
  lay_out(plan, plan.stages > plan.summing_warps ? 2 : 1, format.bits);
  if (side_by_side * (plan.shared_bytes + kReservedBytes) > gpu.shared_bytes_per_block + kReservedBytes) {
    lay_out(plan, 1, format.bits);
  }
  plan.prefetches = many && plan.wide && blocks_each == side_by_side && plan.depth * plan.summing_warps < plan.stages;
  return plan;
}

}  // namespace wd
