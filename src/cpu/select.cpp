// From each token's logits to its experts and their weights.
#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "cpu/pool.h"
#include "cpu/steps.h"
#include "ops/moe/routing.h"

namespace wd::cpu {
namespace {

using Keys = std::span<uint32_t>;  // from rank_key()
using Values = std::span<float>;

// The first of the best keys. Its key is cleared, so that it cannot win again.
int take_best(Keys keys) {
  const auto best = std::ranges::max_element(keys);
  *best = 0;
  return static_cast<int>(best - keys.begin());
}

uint32_t group_key(const Router& router, Keys members) {
  uint32_t best = 0;
  uint32_t second = 0;
  for (const uint32_t key : members) {
    second = std::max(second, std::min(best, key));
    best = std::max(best, key);
  }
  return router.group_score == WD_GROUP_MAX ? best : rank_key(value_of_key(best) + value_of_key(second));
}

void drop_losing_groups(const Router& router, Keys keys) {
  const size_t size = router.experts / router.groups;
  std::array<uint32_t, kMaxGroups> storage;
  const Keys groups = Keys(storage).first(router.groups);
  for (size_t group = 0; group < groups.size(); ++group)
    groups[group] = group_key(router, keys.subspan(group * size, size));
  for (int kept = 0; kept < router.kept_groups; ++kept) take_best(groups);
  for (size_t group = 0; group < groups.size(); ++group) {
    if (groups[group] != 0) std::ranges::fill(keys.subspan(group * size, size), 0);
  }
}

void logits_to_scores(const Router& router, Values values) {
  const float largest = *std::ranges::max_element(values);
  double total = 0;
  if (uses_softmax(router)) {
    for (const float logit : values) total += std::exp(logit - largest);
  }
  for (float& value : values) value = score_of(router, value, largest, static_cast<float>(total));
}

void select_for(const SelectStep& step, int64_t token) {
  const Router& router = step.router;
  std::array<float, WD_MAX_EXPERTS> scores;
  std::array<uint32_t, WD_MAX_EXPERTS> key_storage;
  const Keys keys = Keys(key_storage).first(router.experts);
  bool spoilt = false;
  for (int expert = 0; expert < router.experts; ++expert) {
    scores[expert] = step.logits.load(token, expert);
    spoilt = spoilt || std::isnan(scores[expert]);
    keys[expert] = rank_key(scores[expert]);
  }
  logits_to_scores(router, Values(scores).first(router.experts));
  if (!ranks_logits(router)) {
    for (int expert = 0; expert < router.experts; ++expert) {
      keys[expert] = rank_key(scores[expert] + (router.selection_bias == nullptr ? 0 : router.selection_bias[expert]));
    }
  }
  if (router.groups > 1) drop_losing_groups(router, keys);

  std::array<int, WD_MAX_TOP_K> ids;
  std::array<float, WD_MAX_TOP_K> chosen;
  float chosen_total = 0;
  for (int slot = 0; slot < step.top_k; ++slot) {
    ids[slot] = take_best(keys);
    chosen[slot] = spoilt ? NAN : chosen_score(router, scores.data(), ids[slot]);
    chosen_total += chosen[slot];
  }
  for (int slot = 0; slot < step.top_k; ++slot) {
    step.ids.store_id(token, slot, ids[slot]);
    step.routing_weights.store(token, slot, routing_weight(router, chosen[slot], chosen_total));
  }
}

}  // namespace

void run_select(const SelectStep& step, int threads) {
  parallel_for(threads, step.tokens, [&](int64_t token) { select_for(step, token); });
}

}  // namespace wd::cpu
