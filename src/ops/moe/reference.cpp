#include "ops/moe/reference.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "ops/linear/reference.h"
#include "ops/moe/routing.h"

namespace wd {
namespace {

using Vector = std::vector<double>;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Vector load_row(const Rows& rows, int64_t index, int columns) {
  Vector values(columns);
  for (int column = 0; column < columns; ++column) values[column] = rows.load(index, column);
  return values;
}

double dot(const Vector& left, const Vector& right) {
  return std::inner_product(left.begin(), left.end(), right.begin(), 0.0);
}

void add_expert(const Experts& experts, int expert, double weight, Vector x, Vector& y) {
  if (experts.weight_on_input) {
    for (double& value : x) value *= weight;
  }
  Vector neurons = reference_product(experts.format, experts.up, expert, x);
  const Vector gate =
      experts.activation.gated() ? reference_product(experts.format, experts.gate, expert, x) : Vector(neurons.size());
  for (size_t i = 0; i < neurons.size(); ++i) neurons[i] = experts.activation(gate[i], neurons[i]);
  const Vector output = reference_product(experts.format, experts.down, expert, neurons);
  for (size_t i = 0; i < y.size(); ++i) y[i] += experts.weight_on_input ? output[i] : weight * output[i];
}

Vector logits_of(const Router& router, const Batch& batch, int64_t token) {
  if (batch.logits.data != nullptr) return load_row(batch.logits, token, router.experts);
  const Vector x = load_row(batch.x, token, router.hidden);
  Vector logits(router.experts);
  for (int expert = 0; expert < router.experts; ++expert) {
    double logit = dot(x, load_row(router.weights, expert, router.hidden));
    if (router.logit_bias != nullptr) logit += router.logit_bias[expert];
    logits[expert] = router.logit_dtype == WD_F32 ? logit : round_to(static_cast<float>(logit), router.logit_dtype);
  }
  return logits;
}

// The best `count` of the candidates, which come in rising order so that ties go to the lowest.
std::vector<int> best_of(std::vector<int> candidates, const Vector& keys, size_t count, double& margin) {
  const auto key = [&](int index) { return std::isnan(keys[index]) ? -kInfinity : keys[index]; };
  std::ranges::stable_sort(candidates, std::greater{}, key);
  if (count < candidates.size()) margin = std::min(margin, key(candidates[count - 1]) - key(candidates[count]));
  candidates.resize(count);
  return candidates;
}

std::vector<int> run_of(int first, int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

std::vector<int> experts_of_best_groups(const Router& router, const Vector& keys, double& margin) {
  const int size = router.experts / router.groups;
  Vector group_keys(router.groups);
  const size_t summed = router.group_score == WD_GROUP_TOP2_SUM && router.groups > 1 ? 2 : 1;
  for (int group = 0; group < router.groups; ++group) {
    double ignored = 0;
    for (const int expert : best_of(run_of(group * size, size), keys, summed, ignored)) {
      group_keys[group] += keys[expert];
    }
  }
  std::vector<int> experts;
  for (const int group : best_of(run_of(0, router.groups), group_keys, router.kept_groups, margin)) {
    for (const int expert : run_of(group * size, size)) experts.push_back(expert);
  }
  std::ranges::sort(experts);
  return experts;
}

}  // namespace

ReferenceRouting reference_route(const Router& router, const Batch& batch, int64_t token) {
  const Vector logits = logits_of(router, batch, token);
  const double largest = *std::ranges::max_element(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - largest);
  Vector scores = logits;
  for (double& score : scores) score = score_of(router, score, largest, total);
  Vector keys = ranks_logits(router) ? logits : scores;
  if (router.selection_bias != nullptr) {
    for (int expert = 0; expert < router.experts; ++expert) keys[expert] += router.selection_bias[expert];
  }

  ReferenceRouting routing{.ids = {}, .weights = {}, .margin = kInfinity};
  routing.ids = best_of(experts_of_best_groups(router, keys, routing.margin), keys, batch.top_k, routing.margin);
  const bool spoilt = std::ranges::any_of(logits, [](double logit) { return std::isnan(logit); });
  for (const int id : routing.ids) routing.weights.push_back(spoilt ? NAN : chosen_score(router, scores.data(), id));
  const double chosen_total = std::accumulate(routing.weights.begin(), routing.weights.end(), 0.0);
  for (double& weight : routing.weights) weight = routing_weight(router, weight, chosen_total);
  return routing;
}

std::vector<double> reference_output(const Block& block, const Batch& batch, int64_t token) {
  const Vector x = load_row(batch.x, token, block.hidden());
  Vector y(x.size());
  if (block.experts) {
    ExpertsStep routing{};
    routing.experts = *block.experts;
    routing.ids = batch.ids.from(token);
    for (int slot = 0; slot < batch.top_k; ++slot) {
      const int expert = routing.expert_of(0, slot);
      if (expert >= 0) add_expert(*block.experts, expert, batch.routing_weights.load(token, slot), x, y);
    }
  }
  if (block.shared) {
    const bool gated = block.shared_gate.data != nullptr;
    add_expert(*block.shared, 0, gated ? sigmoid(dot(x, load_row(block.shared_gate, 0, block.hidden()))) : 1.0, x, y);
  }
  return y;
}

}  // namespace wd
