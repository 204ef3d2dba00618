#include "cuda/linear/plan.h"

#include <algorithm>

#include "format/formats.h"

namespace wd {
namespace {

constexpr int kFewTiles = 132;        // at most one for each multiprocessor of an H100
constexpr int kLongRow = 4096;        // columns
constexpr int kReservedBytes = 1024;  // of shared memory, for each block
constexpr int kMostFusedTokens = 2;   // each costs a block another trip to L2
constexpr int kMostStagedBytes = 32 << 10;

void cut_weights(LinearPlan& plan, const Linear& linear, int width, int bits) {
  const int tile_outputs = linear.gated() ? kTileRows / 2 : kTileRows;
  const int matrices = linear.activated ? 1 : linear.count;
  for (int i = 0, tiles = 0; i < kMaxMatrices; ++i) {
    if (i < matrices) tiles += ceil_div(linear.matrices[i].rows, tile_outputs);
    plan.tile_ends[i] = tiles;
  }
  plan.wide = std::all_of(linear.matrices, linear.matrices + linear.count,
                          [&](const Matrix& matrix) { return rows_are_wide(matrix, bits); });
  plan.stages = ceil_div(width, stage_columns(bits));
  // Three blocks of eight warps fit a multiprocessor. One that has it to itself can take twice as many.
  const int most = plan.tiles() <= kFewTiles && width >= kLongRow ? kMostLinearWarps : kMostLinearWarps / 2;
  plan.summing_warps = ceil_div(plan.stages, ceil_div(plan.stages, most));
}

void choose_inputs(LinearPlan& plan, const Input& input, int bits, const GpuFacts& gpu) {
  const auto tokens = static_cast<int>(input.tokens);
  // Neighbouring tokens lie half the banks apart, since a load takes 64 bytes of each.
  plan.staged_stride = round_up(plan.stages * stage_columns(bits), kNormColumns) * 2 + 64;
  const auto fits = [&](int count) { return count * (plan.staged_stride - 64) <= kMostStagedBytes; };

  // A small matrix, such as a router, leaves multiprocessors idle. Smaller groups of tokens put them to work.
  const int most_groups = std::max(1, gpu.multiprocessors / plan.tiles());
  plan.group_tokens = std::min(ceil_div(tokens, std::max(most_groups, ceil_div(tokens, kManyTokens))), kManyTokens);
  plan.groups = FastDivisor::of(ceil_div(tokens, plan.group_tokens));

  const bool fused =
      !input.plain() && plan.tiles() <= kFewTiles && plan.group_tokens <= kMostFusedTokens && fits(plan.group_tokens);
  plan.norm_first = !input.plain() && !fused;
  plan.inputs = fused ? Inputs::kFused : Inputs::kGlobal;
}

void lay_out(LinearPlan& plan, int depth, int width, int bits) {
  const int staged_tokens = plan.inputs == Inputs::kGlobal ? 0 : plan.group_tokens;
  const int square_bytes = staged_tokens * ceil_div(width, kNormColumns) * static_cast<int>(sizeof(float));
  plan.depth = depth;
  plan.facts = plan.summing_warps * depth * stage_bytes(bits);
  plan.squares = plan.facts + kTileRows * static_cast<int>(sizeof(RowFacts));
  plan.staged = round_up(plan.squares + square_bytes, 128);
  plan.shared_bytes = plan.staged + staged_tokens * plan.staged_stride;
}

}  // namespace

LinearPlan plan_linear(const LinearCall& call, const GpuFacts& gpu) {
  const FormatInfo& format = format_info(call.linear.format);
  const int width = call.input.width;
  LinearPlan plan{};
  cut_weights(plan, call.linear, width, format.bits);
  choose_inputs(plan, call.input, format.bits, gpu);
  plan.warps = std::max(plan.summing_warps, ceil_div(plan.group_tokens * kTileRows / 2, 32));

  // As much of a tile as possible is asked for before the wait, but not so much that blocks have to take turns.
  const int resident_warps =
      resident_linear_warps(format.span != 0 && !format.exceptions, plan.group_tokens > kFewTokens);
  const int side_by_side =
      std::min(ceil_div(plan.tiles() * plan.groups.divisor, gpu.multiprocessors), resident_warps / plan.warps);
  const int room = (gpu.shared_bytes_per_block + kReservedBytes) / side_by_side - kReservedBytes;
  lay_out(plan, std::min(ceil_div(plan.stages, plan.summing_warps), kMostLinearDepth), width, format.bits);
  while (plan.depth > 1 && plan.shared_bytes > room) lay_out(plan, plan.depth - 1, width, format.bits);
  if (plan.shared_bytes > gpu.shared_bytes_per_block) {
    plan.inputs = Inputs::kGlobal;
    plan.norm_first = !call.input.plain();
    lay_out(plan, 1, width, format.bits);
  }
  return plan;
}

}  // namespace wd
