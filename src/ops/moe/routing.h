// The arithmetic of routing that both back ends share.
#pragma once

#include <cmath>
#include <cstdint>

#include "ops/moe/views.h"

namespace wd {

constexpr int kMaxGroups = 32;
constexpr float kRenormalizeEpsilon = 1e-20F;

WD_HOST_DEVICE bool uses_softmax(const Router& router) {
  return router.scoring == WD_SCORE_SOFTMAX || router.scoring == WD_SCORE_TOPK_SOFTMAX;
}

// Scores rise with the logits, and saturate where the logits still differ. So the logits are ranked whenever they can
// be.
WD_HOST_DEVICE bool ranks_logits(const Router& router) {
  return router.selection_bias == nullptr && (router.groups == 1 || router.group_score == WD_GROUP_MAX);
}

// `largest` is the token's largest logit, and `total` the sum of exp(logit - largest); only softmax reads them.
template <class Real>
WD_HOST_DEVICE Real score_of(const Router& router, Real logit, Real largest, Real total) {
  if (uses_softmax(router)) return std::exp(logit - largest) / total;
  if (router.scoring == WD_SCORE_SIGMOID) return sigmoid(logit);
  if (router.scoring == WD_SCORE_SPARSEMIXER) return logit;  // chosen_score() does the rest
  return std::sqrt(logit > 20 ? logit : std::log1p(std::exp(logit)));
}

// The score of an expert that was chosen, from all of its token's. SparseMixer is Phi-MoE's (arXiv:2409.12136).
template <class Real>
WD_HOST_DEVICE Real chosen_score(const Router& router, const Real* scores, int expert) {
  const Real own = scores[expert];
  if (router.scoring != WD_SCORE_SPARSEMIXER) return own;
  Real total = 1;
  for (int other = 0; other < router.experts; ++other) {
    const Real logit = scores[other];
    const bool ranks_lower = logit < own || (logit == own && other > expert);
    const bool near = own - logit <= 2 * router.jitter * std::fmax(std::fabs(logit), own);
    if (ranks_lower && near) total += std::exp(logit - own);
  }
  return 1 / total;
}

// An integer that orders as the value does. NaN ranks with -infinity, and 0 is left free to mean "not a candidate".
WD_HOST_DEVICE uint32_t rank_key(float value) {
#ifdef __CUDA_ARCH__
  const uint32_t bits = bits_of(fmaxf(value + 0.0F, -INFINITY));
#else
  const bool is_nan = (bits_of(value) & 0x7fffffffU) > kFloatInfinityBits;
  const uint32_t bits = is_nan ? kFloatInfinityBits | 0x80000000U : bits_of(value + 0.0F);  // -0 ties with 0
#endif
  return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000U);
}

WD_HOST_DEVICE float value_of_key(uint32_t key) {
  return float_from_bits((key & 0x80000000U) != 0 ? key & 0x7fffffffU : ~key);
}

WD_HOST_DEVICE bool divides_by_chosen(const Router& router) {
  return router.renormalize || router.scoring == WD_SCORE_TOPK_SOFTMAX;
}

// `chosen_total` is the sum of the token's chosen scores.
template <class Real>
WD_HOST_DEVICE Real routing_weight(const Router& router, Real score, Real chosen_total) {
  return (divides_by_chosen(router) ? score / (chosen_total + kRenormalizeEpsilon) : score) * router.scale;
}

}  // namespace wd
