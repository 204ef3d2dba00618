#include "cuda/experts/tuning_table.h"

#include <mutex>
#include <shared_mutex>

namespace wd {
namespace {

struct SharedTable {
  std::shared_mutex mutex;
  TuningTable entries;
};

// Never destroyed, since other threads may still make calls while the process exits. The library makes it as it loads.
SharedTable& shared_table() {
  static auto* const table = new SharedTable;
  return *table;
}

}  // namespace

void make_room_for(const TuningEntry& entry, TuningTable& table) {
  TuningTable kept;
  for (const TuningEntry& old : table) {
    if (!old.overlaps(entry)) {
      kept.push_back(old);
      continue;
    }
    if (old.fewest_tokens < entry.fewest_tokens) kept.emplace_back(old).most_tokens = entry.fewest_tokens - 1;
    if (old.most_tokens > entry.most_tokens) kept.emplace_back(old).fewest_tokens = entry.most_tokens + 1;
  }
  table = std::move(kept);
}

void use_tuning_table(TuningTable table) {
  const std::scoped_lock lock(shared_table().mutex);
  shared_table().entries.swap(table);
}

Tuning tabled_tuning(const ExpertsStep& step, std::string_view (*card)()) {
  const Experts& experts = step.experts;
  const TunedLayer layer{experts.hidden, experts.intermediate, experts.count, step.top_k, experts.format};
  const std::shared_lock lock(shared_table().mutex);
  for (const TuningEntry& entry : shared_table().entries) {
    const bool in_range = step.tokens >= entry.fewest_tokens && step.tokens <= entry.most_tokens;
    if (in_range && entry.layer == layer && entry.card == card()) return entry.tuning;
  }
  return {};
}

}  // namespace wd
