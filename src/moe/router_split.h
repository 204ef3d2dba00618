// How the GPU cuts the router's matmul along H. This fixes the order of the sums, so it depends only on the layer.
#pragma once

#include <algorithm>

#include "base/numbers.h"

namespace wd {

struct RouterSplit {
  static constexpr int kWarpColumns = 64;  // a cache line of each row
  static constexpr int kMostWarps = 8;
  static constexpr int kMostSlices = 16;
  static constexpr int kRunExperts = 32;

  int slices;         // each is summed by blocks of its own
  int slice_columns;  // the block's warps take turns over them
  int warps;
  int runs;  // of kRunExperts experts

  static RouterSplit of(int experts, int hidden) {
    constexpr int kLeastWarps = 4;
    const int lines = ceil_div(hidden, kWarpColumns);
    const int slice_lines = std::max(std::min(lines, kLeastWarps), ceil_div(lines, kMostSlices));
    return {.slices = ceil_div(lines, slice_lines),
            .slice_columns = slice_lines * kWarpColumns,
            .warps = std::min(slice_lines, kMostWarps),
            .runs = ceil_div(experts, kRunExperts)};
  }

  // A token's partial sums are [runs + 1, slices, kRunExperts]. The last run holds the shared expert's gate.
  static int most_token_sums(int experts) { return (ceil_div(experts, kRunExperts) + 1) * kMostSlices * kRunExperts; }
  [[nodiscard]] WD_HOST_DEVICE unsigned sum_index(unsigned expert, unsigned slice) const {
    return (expert / kRunExperts * slices + slice) * kRunExperts + expert % kRunExperts;
  }
};

}  // namespace wd
