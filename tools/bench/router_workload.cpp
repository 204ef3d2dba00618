#include "bench/router_workload.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "bench/gates.h"
#include "bench/succeed.h"
#include "measure/comparison.h"

namespace wd::bench {
namespace {

constexpr size_t kMaxRouters = 4096;

}  // namespace

RouterPool::RouterPool(measure::Device& device, Model model, uint64_t seed) : device_(&device), top_k_(model.top_k) {
  model.has_shared_gate = false;
  gates_ = draw_gates(model, seed);
  wd_block unused{};
  bind_gates(model, gates_.data(), host_router_, unused);
  const size_t wanted = layers_for_cold_reads(device.cold_distance(), gates_.size());
  routers_.resize(std::min(wanted, kMaxRouters));
  cold_ = routers_.size() == wanted;
  memory_ = device.allocate(routers_.size() * stride());
  device.copy(memory_.get(), gates_.data(), gates_.size());
  for (size_t done = 1; done < routers_.size(); done *= 2) {
    device.copy(memory_.get() + done * stride(), memory_.get(), std::min(done, routers_.size() - done) * stride());
  }
  for (size_t layer = 0; layer < routers_.size(); ++layer) {
    bind_gates(model, memory_.get() + layer * stride(), routers_[layer], unused);
  }
}

RouterWorkload::RouterWorkload(const RouterPool& pool, int tokens, uint64_t seed)
    : pool_(&pool),
      tokens_(tokens),
      host_x_(kBatches * tokens_ * pool.host_router().hidden),
      x_(pool.device().allocate(std::span(host_x_).size_bytes())),
      ids_(pool.device().allocate(pairs() * sizeof(int32_t))),
      weights_(pool.device().allocate(pairs() * sizeof(float))),
      workspace_(nullptr, nullptr) {
  wd_block block{};
  block.size = sizeof block;
  block.router = &pool.host_router();
  succeed(wd_workspace_bytes(&block, tokens, pool.top_k(), &workspace_bytes_));
  workspace_ = pool.device().allocate(workspace_bytes_);
  measure::Random random(seed);
  for (uint16_t& value : host_x_) value = float_to_bf16(random.bell());
  pool.device().copy(x_.get(), host_x_.data(), std::span(host_x_).size_bytes());
}

void RouterWorkload::run(wd_context context, int call) const {
  context.stream = pool_->device().stream();
  context.workspace = workspace_.get();
  context.workspace_bytes = workspace_bytes_;
  const size_t row = call % kBatches * tokens_;
  wd_batch batch{};
  batch.size = sizeof batch;
  batch.tokens = static_cast<int64_t>(tokens_);
  batch.top_k = pool_->top_k();
  batch.x = x_.get() + row * pool_->host_router().hidden * sizeof(uint16_t);
  batch.ids = ids_.get() + row * batch.top_k * sizeof(int32_t);
  batch.routing_weights = weights_.get() + row * batch.top_k * sizeof(float);
  succeed(wd_route(&context, &pool_->router(call % pool_->layers()), &batch));
}

void RouterWorkload::poison_outputs() const {
  const std::vector<int32_t> ids(pairs(), -1);
  pool_->device().copy(ids_.get(), ids.data(), pairs() * sizeof(int32_t));
}

Accuracy RouterWorkload::accuracy() const {
  const wd_router& router = pool_->host_router();
  std::vector<int32_t> ids(pairs());
  std::vector<float> weights(pairs());
  pool_->device().copy(ids.data(), ids_.get(), pairs() * sizeof(int32_t));
  pool_->device().copy(weights.data(), weights_.get(), pairs() * sizeof(float));
  if (std::ranges::any_of(ids, [&](int32_t id) { return id < 0 || id >= router.num_experts; })) {
    return {std::numeric_limits<double>::quiet_NaN(), std::numeric_limits<double>::quiet_NaN()};
  }
  const size_t top_k = pool_->top_k();
  measure::Comparison comparison;
  bool compared = false;
  for (size_t batch = 0; batch < kBatches; ++batch) {
    const size_t row = batch * tokens_ + (tokens_ - 1) * batch / (kBatches - 1);
    const std::span x = std::span(host_x_).subspan(row * router.hidden, router.hidden);
    Token token{{x.begin(), x.end()}, std::vector<int32_t>(top_k), std::vector<float>(top_k)};
    if (!route_exactly(router, token)) continue;
    compared = true;
    std::vector<double> actual(router.num_experts);
    std::vector<double> expected(router.num_experts);
    for (size_t slot = 0; slot < top_k; ++slot) {
      actual[ids[row * top_k + slot]] += weights[row * top_k + slot];
      expected[token.ids[slot]] += token.weights[slot];
    }
    for (size_t expert = 0; expert < actual.size(); ++expert) comparison.add(actual[expert], expected[expert]);
  }
  require(compared, "the routing of every sampled token is a near-tie; try another --seed");
  return {comparison.relative_l2(), comparison.cosine()};
}

}  // namespace wd::bench
