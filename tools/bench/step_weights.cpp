#include "bench/step_weights.h"

#include <algorithm>
#include <utility>

#include "bench/gates.h"

namespace wd::bench {
namespace {

wd_experts dense_rules(int rows, int columns, const checkpoint::Quantization& format) {
  wd_experts rules{};
  rules.size = sizeof rules;
  rules.num_experts = 1;
  rules.hidden = columns;
  rules.intermediate = rows;
  rules.format = format.format;
  rules.group_size = format.group_size;
  return rules;
}

measure::Palette gain_palette(measure::Random& random) {
  measure::Palette palette{};
  const auto gain = [&]() -> uint32_t { return float_to_bf16(1 + 0.1F * random.bell()); };
  for (uint32_t& word : palette) word = gain() << 16;
  for (uint32_t& word : palette) word |= gain();
  return palette;
}

}  // namespace

StepWeights::StepWeights(const StepModel& model, int layers)
    : model_(&model), dense_layers_(std::min(layers, model.decoder.dense_layers)), layers_(layers) {
  const Decoder& decoder = model.decoder;
  const int hidden = model.blocks.experts.hidden;
  const int wide = decoder.heads * decoder.head_size;
  const int narrow = decoder.kv_heads * decoder.head_size;
  add(&Layer::q, 0, layers, dense_rules(wide, hidden, decoder.format), decoder.qkv_bias, true);
  add(&Layer::k, 0, layers, dense_rules(narrow, hidden, decoder.format), decoder.qkv_bias, true);
  add(&Layer::v, 0, layers, dense_rules(narrow, hidden, decoder.format), decoder.qkv_bias, true);
  add(&Layer::output, 0, layers, dense_rules(hidden, wide, decoder.format), decoder.output_bias, true);
  add(&Layer::shared, 0, dense_layers_, dense_rules(decoder.dense_intermediate, hidden, decoder.format), false, false);
  add(&Layer::shared, dense_layers_, layers - dense_layers_, model.blocks.shared, false, false);
  add(&Layer::experts, dense_layers_, layers - dense_layers_, model.blocks.experts, model.blocks.has_expert_bias,
      false);
  add(nullptr, 0, 1, dense_rules(decoder.vocabulary, hidden, {model.head_format}), false, true);
}

void StepWeights::add(BoundExperts Layer::* member, int first_layer, int layers, const wd_experts& rules, bool biases,
                      bool up_alone) {
  const size_t count = static_cast<size_t>(layers) * rules.num_experts;
  if (count != 0) parts_.push_back({member, first_layer, layers, rules.num_experts, {rules, biases, count, up_alone}});
}

// Enough for any of a layer's gains, or its sinks.
size_t StepWeights::gain_bytes() const {
  const int widest = std::max(model_->blocks.experts.hidden, model_->decoder.heads * model_->decoder.head_size);
  return round_up(widest * sizeof(uint16_t), measure::kMemoryAlignment);
}

size_t StepWeights::bytes() const {
  const wd_experts& experts = model_->blocks.experts;
  size_t total =
      layers_.size() * (kGains * gain_bytes() + sizeof(uint16_t) * experts.hidden * (experts.num_experts + 2));
  for (const Part& part : parts_) total += part.layout.bytes();
  return total;
}

void StepWeights::fill(measure::Device& device, uint64_t seed, const Sample& sample) {
  measure::Random random(seed);
  const auto allocate = [&](size_t bytes) { return memory_.emplace_back(device.allocate(bytes)).get(); };
  for (Part& part : parts_) {
    uint8_t* base = allocate(part.layout.bytes());
    part.layout.fill(device, base, random.bits(), sample);
    for (int i = 0; i < part.layers; ++i) {
      BoundExperts& bound = part.member == nullptr ? head_ : layers_[part.first_layer + i].*part.member;
      part.layout.bind(base, static_cast<size_t>(i) * part.experts, part.experts, bound);
    }
  }
  const size_t all_gains = layers_.size() * kGains * gain_bytes();
  uint8_t* gains = allocate(all_gains);
  device.fill({gains, all_gains}, gain_palette(random), random.bits());
  for (Layer& layer : layers_) {
    for (const uint8_t*& gain : layer.gains) gain = std::exchange(gains, gains + gain_bytes());
    if (layer.experts.experts.num_experts == 0) continue;
    const std::vector<uint8_t> gates = draw_gates(model_->blocks, random.bits());
    gate_bytes_ = gates.size();
    uint8_t* copy = allocate(gates.size());
    device.copy(copy, gates.data(), gates.size());
    layer.block.size = sizeof layer.block;
    layer.block.experts = &layer.experts.experts;
    if (layer.shared.experts.num_experts != 0) layer.block.shared = &layer.shared.experts;
    bind_gates(model_->blocks, copy, layer.router, layer.block);
  }
}

double StepWeights::bytes_read(double distinct_experts) const {
  auto total = static_cast<double>(gate_bytes_ * (layers_.size() - dense_layers_));
  for (const Part& part : parts_) {
    total += part.layers * part.layout.expert_bytes() * (part.member == &Layer::experts ? distinct_experts : 1);
  }
  return total;
}

}  // namespace wd::bench
