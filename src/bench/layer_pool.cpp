#include "bench/layer_pool.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "format/dtype.h"

namespace wd::bench {
namespace {

constexpr float kLogitBiasDeviation = 0.1F;
constexpr float kSelectionBiasDeviation = 0.002F;

}  // namespace

size_t layers_for_cold_reads(size_t distance, size_t least_bytes) { return 1 + ceil_div(distance, least_bytes); }

LayerPool::LayerPool(measure::Device& device, const Model& model, bool whole_block, uint64_t seed, const Sample& sample)
    : device_(&device), model_(model), routed_(model.experts, model.has_expert_bias, 1) {
  measure::Random seeds(seed);
  const uint64_t gate_seed = seeds.bits();
  if (whole_block) draw_gates(gate_seed);
  if (whole_block && model.shared.num_experts != 0) shared_.emplace(model.shared, false, 1);
  allocate();
  routed_.fill(device, memory_.get(), seeds.bits(), sample);
  if (shared_) shared_->fill(device, shared_base(), seeds.bits(), sample);
  for (int layer = 0; layer < layers_; ++layer) add_layer(layer);
}

void LayerPool::draw_gates(uint64_t seed) {
  measure::Random random(seed);
  const auto append = [&](size_t count, wd_dtype dtype, float deviation) {
    const size_t start = gates_.size();
    const size_t width = dtype_bytes(dtype);
    gates_.resize(start + count * width);
    for (size_t i = 0; i < count; ++i) store_float(&gates_[start + i * width], dtype, deviation * random.bell());
  };
  const size_t experts = model_.experts.num_experts;
  const int hidden = model_.experts.hidden;
  append((experts + (model_.has_shared_gate ? 1 : 0)) * hidden, WD_BF16, 1 / std::sqrt(static_cast<float>(hidden)));
  if (model_.has_logit_bias) append(experts, WD_F32, kLogitBiasDeviation);
  if (model_.has_selection_bias) append(experts, WD_F32, kSelectionBiasDeviation);
  bind_gates(gates_.data(), host_);
}

void LayerPool::bind_gates(const uint8_t* gates, BoundBlock& bound) const {
  const auto take = [&](size_t bytes) { return std::exchange(gates, gates + bytes); };
  const size_t experts = model_.experts.num_experts;
  const size_t row_bytes = sizeof(uint16_t) * model_.experts.hidden;
  wd_router& router = bound.router;
  router = model_.router;
  router.hidden = model_.experts.hidden;
  router.dtype = WD_BF16;
  router.logit_dtype = WD_F32;  // rounded logits would differ from the reference's by a whole step now and then
  router.weights = take(experts * row_bytes);
  if (model_.has_shared_gate) bound.block.shared_gate = take(row_bytes);
  if (model_.has_logit_bias) router.logit_bias = reinterpret_cast<const float*>(take(experts * sizeof(float)));
  if (model_.has_selection_bias) router.selection_bias = reinterpret_cast<const float*>(take(experts * sizeof(float)));
  bound.block.router = &router;
}

void LayerPool::allocate() {
  // The least that a call reads is when all its tokens choose the same experts.
  const size_t wanted = layers_for_cold_reads(device_->cold_distance(), static_cast<size_t>(bytes_read(model_.top_k)));
  const size_t layers = std::min<size_t>(wanted, kMaxLayers);
  layers_ = static_cast<int>(layers);
  cold_ = layers == wanted;
  routed_ = ExpertsLayout(model_.experts, model_.has_expert_bias, layers * model_.experts.num_experts);
  if (shared_) shared_.emplace(model_.shared, false, layers);
  bytes_ =
      routed_.bytes() + (shared_ ? shared_->bytes() : 0) + layers * round_up(gates_.size(), measure::kMemoryAlignment);
  const size_t free = device_->free_bytes();
  require(bytes_ <= free, "{} cold layer(s) of this size need {} MB, but {} MB are free", layers, bytes_ / 1000000,
          free / 1000000);
  memory_ = device_->allocate(bytes_);
}

void LayerPool::add_layer(int layer) {
  const int count = model_.experts.num_experts;
  BoundBlock& bound = blocks_.emplace_back();
  routed_.bind(memory_.get(), static_cast<size_t>(layer) * count, count, bound.experts);
  bound.block.size = sizeof bound.block;
  bound.block.experts = &bound.experts.experts;
  if (shared_) {
    shared_->bind(shared_base(), layer, 1, bound.shared);
    bound.block.shared = &bound.shared.experts;
  }
  if (gates_.empty()) return;
  uint8_t* gates = memory_.get() + bytes_ - (layers_ - layer) * round_up(gates_.size(), measure::kMemoryAlignment);
  device_->copy(gates, gates_.data(), gates_.size());
  bind_gates(gates, bound);
}

double LayerPool::bytes_read(double distinct_experts) const {
  const double always = static_cast<double>(gates_.size()) + (shared_ ? shared_->expert_bytes() : 0);
  return distinct_experts * routed_.expert_bytes() + always;
}

void LayerPool::fetch(int layer, int expert, HostExpert& host) const {
  if (expert != kSharedExpert) {
    const size_t index = static_cast<size_t>(layer) * model_.experts.num_experts + expert;
    routed_.fetch(*device_, memory_.get(), index, host.bytes, host.bound);
  } else if (shared_) {
    shared_->fetch(*device_, shared_base(), layer, host.bytes, host.bound);
  }
}

}  // namespace wd::bench
