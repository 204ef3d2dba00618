// How the GPU cuts the router's matmul along H. This fixes the order of the sums, so it depends only on the layer.
#pragma once

#include <algorithm>

#include "base/numbers.h"
#include "ops/workspace.h"

namespace wd {

struct RouterSplit {
  static constexpr int kLineColumns = 64;  // a cache line of BF16
  static constexpr int kMostWarps = 8;
  static constexpr int kMostSlices = 16;
  static constexpr int kRunExperts = 32;

  int slices;         // each is summed by blocks of its own
  int slice_columns;  // the block's warps take turns over them
  int warps;
  int warp_lines;  // of each row, in one turn: 1 or 2
  int runs;        // of kRunExperts experts

  // Aims at a block for each multiprocessor of a large card at one token, and at one turn for each warp.
  static RouterSplit of(int experts, int hidden) {
    constexpr int kBlocks = 128;
    constexpr int kBlockExperts = 16;
    constexpr int kLeastWarps = 4;
    const int lines = ceil_div(hidden, kLineColumns);
    const int wanted = std::max(kBlocks / ceil_div(experts, kBlockExperts), ceil_div(lines, 2 * kMostWarps));
    const int slice_lines = std::max(std::min(lines, kLeastWarps), ceil_div(lines, std::min(wanted, kMostSlices)));
    const int warp_lines = slice_lines > kMostWarps ? 2 : 1;
    return {.slices = ceil_div(lines, slice_lines),
            .slice_columns = slice_lines * kLineColumns,
            .warps = std::min(ceil_div(slice_lines, warp_lines), kMostWarps),
            .warp_lines = warp_lines,
            .runs = ceil_div(experts, kRunExperts)};
  }

  // A token's partial sums are [runs + 1, slices, kRunExperts]. The last run holds the shared expert's gate.
  static int most_token_sums(int experts) { return (ceil_div(experts, kRunExperts) + 1) * kMostSlices * kRunExperts; }
  static Rows take_partial_sums(int tokens, int experts, Workspace& workspace) {
    return workspace.take(tokens, most_token_sums(experts), WD_F32);
  }
  [[nodiscard]] WD_HOST_DEVICE unsigned gate_row() const { return runs * kRunExperts; }
  [[nodiscard]] WD_HOST_DEVICE unsigned sum_index(unsigned expert, unsigned slice) const {
    return (expert / kRunExperts * slices + slice) * kRunExperts + expert % kRunExperts;
  }
};

}  // namespace wd
