// How the vector loops ask for weights before they need them.
#pragma once

#include "cpu/kernels.h"

namespace wd::cpu {

constexpr int kLineBytes = 64;
constexpr int kPrefetchBytes = 512;

// Asks for the start of each stream of rows, which a loop's own prefetches pass over.
template <class Codec>
[[gnu::always_inline]] inline void prefetch_starts(const Tile& tile, int streams) {
  const int apart = (tile.rows.end - tile.rows.begin) / streams;
  for (int byte = 0; byte < kPrefetchBytes; byte += kLineBytes) {
    for (int row = tile.rows.begin; row < tile.rows.end; row += apart) {
      __builtin_prefetch(tile.matrix.weights.at(tile.expert, row) + byte);
      if (Codec::kScaled && byte < 2 * kLineBytes) {
        __builtin_prefetch(tile.matrix.scale_row(tile.expert, row) + byte);
      }
    }
  }
}

}  // namespace wd::cpu
