// Random weights for every layer of a model, and its head.
#pragma once

#include <warpdecode/step.h>

#include <array>
#include <deque>
#include <string>
#include <vector>

#include "bench/decoder.h"
#include "bench/experts_layout.h"
#include "bench/presets.h"

namespace wd::bench {

struct StepModel {
  std::string name;
  Model blocks;
  Decoder decoder;
  wd_format head_format = WD_FORMAT_BF16;
};

class StepWeights {
 public:
  enum Gain : uint8_t { kAttentionNorm, kQueryNorm, kKeyNorm, kSinks, kMlpNorm, kGains };

  struct Layer {
    BoundExperts q, k, v, output;  // each holds its matrix as `up`
    BoundExperts experts, shared;  // a dense layer has only `shared`, its MLP
    wd_router router{};
    wd_block block{};  // with no experts in a dense layer
    std::array<const uint8_t*, kGains> gains{};
  };

  // Lays out the model's first `layers`, but allocates nothing.
  StepWeights(const StepModel& model, int layers);

  [[nodiscard]] size_t bytes() const;
  void fill(measure::Device& device, uint64_t seed, const Sample& sample);

  [[nodiscard]] const StepModel& model() const { return *model_; }
  [[nodiscard]] const std::deque<Layer>& layers() const { return layers_; }
  [[nodiscard]] const BoundExperts& head() const { return head_; }

  // What a step reads if each block's tokens choose this many distinct experts.
  [[nodiscard]] double bytes_read(double distinct_experts) const;

 private:
  // One tensor or set of experts, for each layer that has it.
  struct Part {
    BoundExperts Layer::* member;  // null for the head
    int first_layer;
    int layers;
    int experts;
    ExpertsLayout layout;
  };

  void add(BoundExperts Layer::* member, int first_layer, int layers, const wd_experts& rules, bool biases,
           bool up_alone);
  [[nodiscard]] size_t gain_bytes() const;

  const StepModel* model_;
  int dense_layers_;
  std::deque<Layer> layers_;
  BoundExperts head_;
  std::deque<Part> parts_;
  std::vector<measure::Memory> memory_;
  size_t gate_bytes_ = 0;
};

}  // namespace wd::bench
