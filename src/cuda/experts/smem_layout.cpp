#include "cuda/experts/smem_layout.h"

#include <algorithm>
#include <bit>

#include "format/formats.h"

namespace wd {

int most_groups(const ExpertsStep& step, int group_pairs) {
  return std::min(step.pairs(), step.experts.count + step.pairs() / group_pairs);
}

bool has_many_pairs(const ExpertsStep& step) { return step.pairs() > 4 * step.experts.count; }

int64_t expert_bytes(const Experts& experts) {
  return int64_t{3} * experts.hidden * experts.intermediate * format_info(experts.format).bits / 8;
}

int64_t most_step_bytes(const ExpertsStep& step) {
  return std::min(step.pairs(), step.experts.count) * expert_bytes(step.experts);
}

SmemLayout lay_out_smem(const ExpertsStep& step, int group_pairs, int ring_bytes, int slot_bytes) {
  const int groups = most_groups(step, group_pairs);
  SmemLayout shared{};
  int end = SmemLayout::kGroups + 4 * groups;
  const auto take = [&](int bytes, int alignment = 16) {
    end = round_up(end, alignment) + bytes;
    return end - bytes;
  };
  shared.members = take(2 * (step.pairs() <= SmemLayout::kOneWarpPairs ? groups * group_pairs : step.pairs()));
  shared.pair_experts = take(2 * step.pairs());
  shared.pair_weights = take(4 * step.pairs());
  shared.rings = take(ring_bytes, kStageAlignment);
  shared.slots = take(slot_bytes);
  shared.bytes = end;
  end = shared.rings;
  shared.counts = take(2 * step.experts.count * ceil_div(step.pairs(), 32));
  shared.expert_groups = take(8 * step.experts.count);
  shared.pair_ranks = take(2 * step.pairs());
  shared.run_totals = take(4 * 32);
  shared.bytes = std::max(shared.bytes, end);
  return shared;
}

int spread_out(int shared_bytes, int blocks, const GpuFacts& gpu) {
  return blocks > gpu.multiprocessors ? shared_bytes : std::max(shared_bytes, gpu.shared_bytes_per_block / 2 + 1024);
}

bool rows_are_wide(const Matrix& matrix, int bits) {
  const Plane& weights = matrix.weights;
  return reinterpret_cast<uintptr_t>(weights.data) % 16 == 0 && weights.expert_stride % 16 == 0 &&
         weights.row_stride % 16 == 0 && matrix.columns * bits % 128 == 0;
}

bool fits_tensor_map(const Matrix& matrix, int bits) {
  const Plane& weights = matrix.weights;
  return rows_are_wide(matrix, bits) && weights.expert_stride > weights.row_stride * (matrix.rows - 1) &&
         weights.expert_stride < int64_t{1} << 40;
}

int64_t dense_bytes(const Matrix& matrix, int bits) {
  const int64_t row_bytes = int64_t{matrix.columns} * bits / 8;
  return rows_are_wide(matrix, bits) && matrix.weights.row_stride == row_bytes ? row_bytes * matrix.rows : 0;
}

L2Prefetch plan_l2_prefetch(const ExpertsStep& step, const Matrix& matrix, int blocks, int slice_kibibytes) {
  const int bits = format_info(step.experts.format).bits;
  const int64_t row_bytes = int64_t{matrix.columns} * bits / 8;
  // Rows of gate and up may alternate, and then both are wanted.
  if (!rows_are_wide(matrix, bits) || matrix.weights.row_stride > 2 * row_bytes) return {};
  L2Prefetch l2_prefetch{};
  l2_prefetch.pairs_log2 = std::bit_width<uint32_t>(std::min(step.pairs(), 32)) - 1;
  const int64_t bytes = matrix.weights.row_stride * (matrix.rows - 1) + row_bytes;
  l2_prefetch.spacing =
      static_cast<int>(std::min<int64_t>(bytes / ceil_div(blocks, 1 << l2_prefetch.pairs_log2), 1 << 30)) & -128;
  l2_prefetch.slice_bytes = std::min(slice_kibibytes << 10, l2_prefetch.spacing / L2Prefetch::kSlices);
  return l2_prefetch;
}

bool is_plain(const Matrix& matrix) { return matrix.bias.data == nullptr && matrix.global_scales.data == nullptr; }

}  // namespace wd
