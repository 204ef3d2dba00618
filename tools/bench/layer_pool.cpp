#include "bench/layer_pool.h"

#include <algorithm>

#include "base/error.h"
#include "bench/gates.h"

namespace wd::bench {

size_t layers_for_cold_reads(size_t distance, size_t least_bytes) { return 1 + ceil_div(distance, least_bytes); }

LayerPool::LayerPool(measure::Device& device, const Model& model, bool whole_block, uint64_t seed, const Sample& sample)
    : device_(&device), model_(model), routed_(model.experts, model.has_expert_bias, 1) {
  measure::Random seeds(seed);
  const uint64_t gate_seed = seeds.bits();
  if (whole_block) {
    gates_ = draw_gates(model, gate_seed);
    bind_gates(model, gates_.data(), host_.router, host_.block);
  }
  if (whole_block && model.shared.num_experts != 0) shared_.emplace(model.shared, false, 1);
  allocate();
  routed_.fill(device, memory_.get(), seeds.bits(), sample);
  if (shared_) shared_->fill(device, shared_base(), seeds.bits(), sample);
  for (int layer = 0; layer < layers_; ++layer) add_layer(layer);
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
  bind_gates(model_, gates, bound.router, bound.block);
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
