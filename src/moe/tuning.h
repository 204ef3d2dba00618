#pragma once

#include <optional>

namespace wd {

// Overrides of the tile kernels' launch parameters; docs/kernels.md explains each.
struct Tuning {
  std::optional<int> warps;
  std::optional<int> group_pairs;
  std::optional<int> up_spread;
  std::optional<int> down_rows;
  std::optional<int> down_segments;
  std::optional<int> down_slots;
  std::optional<int> prefetch;
  std::optional<int> bundle_log2;
  std::optional<int> direct_up;
  std::optional<int> direct_down;
};

// Reads "name=value,...", which may be null. Throws on an unknown name or a value out of range.
Tuning parse_tuning(const char* text);

}  // namespace wd
