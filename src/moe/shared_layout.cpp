#include "moe/shared_layout.h"

#include <algorithm>

namespace wd {

int most_groups(const ExpertsStep& step, int group_pairs) {
  return std::min(step.pairs(), step.experts.count + step.pairs() / group_pairs);
}

SharedLayout lay_out_shared(const ExpertsStep& step, int group_pairs, int ring_bytes, int slot_bytes) {
  const int groups = most_groups(step, group_pairs);
  SharedLayout shared{};
  int end = SharedLayout::kGroups + 4 * groups;
  const auto take = [&](int bytes, int alignment = 16) {
    end = round_up(end, alignment) + bytes;
    return end - bytes;
  };
  shared.members = take(2 * groups * group_pairs);
  shared.pair_experts = take(2 * step.pairs());
  shared.pair_weights = take(4 * step.pairs());
  shared.rings = take(ring_bytes, kStageAlignment);
  shared.slots = take(slot_bytes);
  shared.bytes = end;
  end = shared.rings;
  shared.counts = take(2 * step.experts.count * ceil_div(step.pairs(), 32));
  shared.expert_groups = take(4 * step.experts.count);
  shared.pair_ranks = take(2 * step.pairs());
  shared.run_totals = take(4 * 32);
  shared.bytes = std::max(shared.bytes, end);
  return shared;
}

bool rows_are_wide(const Matrix& matrix, int bits) {
  const Plane& weights = matrix.weights;
  return reinterpret_cast<uintptr_t>(weights.data) % 16 == 0 && weights.expert_stride % 16 == 0 &&
         weights.row_stride % 16 == 0 && matrix.columns * bits % 128 == 0;
}

bool is_plain(const Matrix& matrix) { return matrix.bias.data == nullptr && matrix.global_scales.data == nullptr; }

}  // namespace wd
