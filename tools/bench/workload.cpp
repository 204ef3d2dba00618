#include "bench/workload.h"

#include <algorithm>
#include <bitset>

#include "bench/succeed.h"

namespace wd::bench {

Workload::Workload(const LayerPool& pool, const TokenSource& source, int calls, int tokens)
    : pool_(&pool),
      calls_(calls),
      tokens_(tokens),
      hidden_(pool.model().experts.hidden),
      top_k_(pool.model().top_k),
      x_(pool.device().allocate(output_bytes())),
      y_(pool.device().allocate(output_bytes())),
      ids_(pool.device().allocate(rows() * top_k_ * sizeof(int32_t))),
      weights_(pool.device().allocate(rows() * top_k_ * sizeof(float))),
      workspace_(nullptr, nullptr) {
  succeed(wd_workspace_bytes(&pool.block(0), tokens, pool.model().top_k, &workspace_bytes_));
  workspace_ = pool.device().allocate(workspace_bytes_);
  upload(source);
}

void Workload::upload(const TokenSource& source) {
  std::vector<uint16_t> x(rows() * hidden_);
  std::vector<int32_t> ids(rows() * top_k_);
  std::vector<float> weights(ids.size());
  for (size_t call = 0; call < calls_; ++call) {
    for (size_t index = 0; index < tokens_; ++index) {
      const Token token = source.token(static_cast<int>(call), static_cast<int>(index));
      const size_t row = call * tokens_ + (row_of_first_token(static_cast<int>(call)) + index) % tokens_;
      std::ranges::copy(token.x, &x[row * hidden_]);
      std::ranges::copy(token.ids, &ids[row * top_k_]);
      std::ranges::copy(token.weights, &weights[row * top_k_]);
    }
  }
  pool_->device().copy(x_.get(), x.data(), output_bytes());
  pool_->device().copy(ids_.get(), ids.data(), ids.size() * sizeof(int32_t));
  pool_->device().copy(weights_.get(), weights.data(), weights.size() * sizeof(float));
}

void Workload::run(const wd_context& context, int call) const {
  forward(context, pool_->block(call % pool_->layers()), call);
}

wd_plan Workload::plan(const wd_context& context) const {
  wd_plan found{};
  found.size = sizeof found;
  succeed(
      wd_plan_block(&context, &pool_->block(0), static_cast<int64_t>(tokens_), static_cast<int32_t>(top_k_), &found));
  return found;
}

void Workload::run_without_router(const wd_context& context, int call) const {
  wd_block block = pool_->block(call % pool_->layers());
  block.router = nullptr;
  forward(context, block, call);
}

void Workload::forward(wd_context context, const wd_block& block, int call) const {
  context.stream = pool_->device().stream();
  context.workspace = workspace_.get();
  context.workspace_bytes = workspace_bytes_;
  const size_t row = call * tokens_;
  wd_batch batch{};
  batch.size = sizeof batch;
  batch.tokens = static_cast<int64_t>(tokens_);
  batch.top_k = static_cast<int32_t>(top_k_);
  batch.x = x_.get() + row * hidden_ * sizeof(uint16_t);
  batch.y = y_.get() + row * hidden_ * sizeof(uint16_t);
  batch.ids = ids_.get() + row * top_k_ * sizeof(int32_t);
  batch.routing_weights = weights_.get() + row * top_k_ * sizeof(float);
  succeed(wd_block_forward(&context, &block, &batch));
}

void Workload::poison_outputs() const {
  measure::Palette nans{};
  nans.fill(0xffffffffU);
  pool_->device().fill({y_.get(), output_bytes()}, nans, 0);
}

std::vector<uint16_t> Workload::outputs() const {
  std::vector<uint16_t> y(rows() * hidden_);
  pool_->device().copy(y.data(), y_.get(), output_bytes());
  return y;
}

size_t Workload::row_of_first_token(int call) const { return call * tokens_ + (tokens_ - 1) * (call % 4) / 3; }

double Workload::distinct_experts() const {
  std::vector<uint32_t> ids(rows() * top_k_);
  pool_->device().copy(ids.data(), ids_.get(), ids.size() * sizeof(uint32_t));
  size_t total = 0;
  for (size_t call = 0; call < calls_; ++call) {
    std::bitset<WD_MAX_EXPERTS> chosen;
    for (const uint32_t id : std::span(ids).subspan(call * tokens_ * top_k_, tokens_ * top_k_)) {
      if (id < chosen.size()) chosen.set(id);
    }
    total += chosen.count();
  }
  return static_cast<double>(total) / static_cast<double>(calls_);
}

}  // namespace wd::bench
