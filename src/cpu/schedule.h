// A chunk's (token, slot) pairs, sorted by expert and cut into groups that one tile can multiply.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/kernels.h"
#include "ops/moe/views.h"

namespace wd::cpu {

// Larger chunks would only push their tokens out of the cache.
constexpr int kMostChunkTokens = 1024;

struct Pair {
  uint16_t token;
  uint16_t slot;
};

// Shares `count` inputs among the fewest tiles, evenly but for the kernel's own groups. Returns those of one tile.
Span tile_inputs(int count, int tile);

struct Group {
  int expert;
  Span places;  // among the sorted pairs

  [[nodiscard]] size_t size() const { return places.end - places.begin; }
};

class Schedule {
 public:
  // `pairs` has room for all of the step's.
  Schedule(const ExpertsStep& step, Pair* pairs);

  [[nodiscard]] int groups() const { return first_groups_[experts_]; }
  [[nodiscard]] Group group(int index) const;  // by rising expert
  [[nodiscard]] Span groups_of(int expert) const { return {first_groups_[expert], first_groups_[expert + 1]}; }
  [[nodiscard]] Pair pair(int place) const { return pairs_[place]; }

 private:
  static_assert(kMostChunkTokens * WD_MAX_TOP_K <= UINT16_MAX);
  using ByExpert = std::array<uint16_t, WD_MAX_EXPERTS + 1>;

  int experts_;
  const Pair* pairs_;
  ByExpert first_places_;
  ByExpert first_groups_;
};

}  // namespace wd::cpu
