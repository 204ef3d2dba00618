#include "bench/error_check.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <limits>

#include "base/cores.h"
#include "base/error.h"
#include "measure/comparison.h"
#include "ops/moe/reference.h"
#include "ops/moe/validate.h"

namespace wd::bench {
namespace {

constexpr size_t kLeastSamples = 4;
// Small layers take more samples, since their rounding errors average out less.
constexpr size_t kLeastNeurons = 16384;
constexpr double kNearTie = 1e-5;

Rows one_row(const void* data, wd_dtype dtype) { return {static_cast<uint8_t*>(const_cast<void*>(data)), 0, dtype}; }

Batch batch_of(const Token& token, int top_k) {
  Batch batch{};
  batch.tokens = 1;
  batch.top_k = top_k;
  batch.x = one_row(token.x.data(), WD_BF16);
  return batch;
}

// One slot's share of a token's output. The slot after the last is the shared expert.
std::vector<double> term_of(const LayerPool& pool, int layer, const Token& token, size_t slot) {
  const bool shared = slot == token.ids.size();
  LayerPool::HostExpert host;
  pool.fetch(layer, shared ? LayerPool::kSharedExpert : token.ids[slot], host);
  wd_block block{};
  block.size = sizeof block;
  block.experts = &host.bound.experts;
  block.shared = shared ? block.experts : nullptr;
  block.shared_gate = shared ? pool.host_shared_gate() : nullptr;
  const int32_t id = 0;
  Batch batch = batch_of(token, shared ? 0 : 1);
  batch.ids = one_row(&id, WD_I32);
  batch.routing_weights = one_row(token.weights.data() + slot, WD_F32);
  return reference_output(checked_block(&block), batch, 0);
}

}  // namespace

bool route_exactly(const wd_router& router, Token& token) {
  wd_block block{};
  block.size = sizeof block;
  block.router = &router;
  const ReferenceRouting routing = reference_route(checked_block(&block).router.value_or(Router{}),
                                                   batch_of(token, static_cast<int>(token.ids.size())), 0);
  token.ids = routing.ids;
  std::ranges::transform(routing.weights, token.weights.begin(), [](double w) { return static_cast<float>(w); });
  return routing.margin > kNearTie;
}

ErrorCheck::ErrorCheck(const LayerPool& pool, const TokenSource& source, int calls) {
  const size_t neurons = static_cast<size_t>(pool.model().top_k) * pool.model().experts.intermediate;
  const size_t wanted = std::max(kLeastSamples, kLeastNeurons / neurons);
  for (int call = 0; call < calls && samples_.size() < wanted; ++call) {
    Token token = source.token(call, 0);
    if (pool.host_router() != nullptr && !route_exactly(*pool.host_router(), token)) continue;
    samples_.push_back({call, token, std::vector<double>(token.x.size())});
  }
  require(!samples_.empty(), "the routing of every sampled token is a near-tie; try another --seed");
  compute(pool);
}

void ErrorCheck::compute(const LayerPool& pool) {
  const size_t slots = pool.model().top_k + (pool.block(0).shared == nullptr ? 0 : 1);
  std::vector<std::vector<double>> terms(samples_.size() * slots);
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t index = next++; index < terms.size(); index = next++) {
      const Sample& sample = samples_[index / slots];
      terms[index] = term_of(pool, sample.call % pool.layers(), sample.token, index % slots);
    }
  };
  std::vector<std::future<void>> workers(std::min<size_t>(usable_cores(), terms.size()));
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  for (auto& worker : workers) worker.get();
  for (size_t index = 0; index < terms.size(); ++index) {
    std::vector<double>& y = samples_[index / slots].y;
    std::ranges::transform(y, terms[index], y.begin(), std::plus{});
  }
}

Accuracy ErrorCheck::of(const Workload& workload) const {
  const std::vector<uint16_t> outputs = workload.outputs();
  if (std::ranges::any_of(outputs, [](uint16_t code) { return !std::isfinite(bf16_to_float(code)); })) {
    return {std::numeric_limits<double>::quiet_NaN(), std::numeric_limits<double>::quiet_NaN()};
  }
  measure::Comparison comparison;
  for (const Sample& sample : samples_) {
    if (sample.call >= workload.calls()) break;
    const uint16_t* row = &outputs[workload.row_of_first_token(sample.call) * sample.y.size()];
    for (size_t column = 0; column < sample.y.size(); ++column) {
      comparison.add(bf16_to_float(row[column]), sample.y[column]);
    }
  }
  return {comparison.relative_l2(), comparison.cosine()};
}

}  // namespace wd::bench
