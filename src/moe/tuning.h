#pragma once

#include <optional>

namespace wd {

// Overrides of the tile kernels' launch parameters; docs/kernels.md explains each.
struct Tuning {
  std::optional<int> up_warps;
  std::optional<int> up_blocks;
  std::optional<int> up_run;
  std::optional<int> down_warps;
  std::optional<int> down_rows;
  std::optional<int> down_segments;
  std::optional<int> down_spread;
  std::optional<int> prefetch;
  std::optional<int> release_late;
  std::optional<int> evict_first;
};

// Reads "name=value,...", which may be null. Throws on an unknown name or a value out of range.
Tuning parse_tuning(const char* text);

}  // namespace wd
