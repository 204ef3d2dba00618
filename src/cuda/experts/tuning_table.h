// Launch parameters that a search found, by card, layer and batch size.
#pragma once

#include <warpdecode/warpdecode.h>

#include <string>
#include <string_view>
#include <vector>

#include "cuda/experts/tuning.h"
#include "ops/moe/views.h"

namespace wd {

struct TunedLayer {
  int hidden;
  int intermediate;
  int experts;
  int top_k;
  wd_format format;

  bool operator==(const TunedLayer&) const = default;
};

struct TuningEntry {
  std::string card;  // its name, as CUDA gives it
  TunedLayer layer;
  int fewest_tokens;
  int most_tokens;
  Tuning tuning;

  [[nodiscard]] bool overlaps(const TuningEntry& other) const {
    return layer == other.layer && fewest_tokens <= other.most_tokens && other.fewest_tokens <= most_tokens &&
           card == other.card;
  }
};

using TuningTable = std::vector<TuningEntry>;

// Takes the batch sizes of `entry` out of the entries that overlap it.
void make_room_for(const TuningEntry& entry, TuningTable& table);

// For all threads, and safe while they make calls.
void use_tuning_table(TuningTable table);

// From the first entry that fits, or else the planner's own choices. Allocates nothing, and asks for the card's name
// only if the rest of an entry fits.
Tuning tabled_tuning(const ExpertsStep& step, std::string_view (*card)());

}  // namespace wd
