// A whole decode step through the C API, and the tensors that it needs.
#pragma once

#include <warpdecode/step.h>

#include <cstdint>
#include <vector>

#include "bench/step_weights.h"

namespace wd::bench {

// Every sequence is `context` tokens long, with random keys and values, and each run repeats the same step.
class StepWorkload {
 public:
  StepWorkload(measure::Device& device, const StepWeights& weights, int tokens, int context, uint64_t seed);

  // Of the keys and values in the model's first `layers`, all of which a step reads.
  static size_t cache_bytes(const Decoder& decoder, int layers, int tokens, int context);

  // Adds the stream and the workspace to `context`. Its overlap_launch also makes the calls read early.
  void run(wd_context context) const;

  // Of the last run.
  [[nodiscard]] std::vector<uint16_t> logits() const;
  [[nodiscard]] double distinct_experts() const;  // a mean over the blocks

 private:
  using Layer = StepWeights::Layer;

  uint8_t* allocate(size_t bytes);
  uint8_t* draw(size_t values, measure::Random& random);
  [[nodiscard]] wd_attention attention_of(int layer) const;
  [[nodiscard]] size_t workspace_bytes() const;
  [[nodiscard]] wd_input input_of(const uint8_t* x, int width) const;
  [[nodiscard]] wd_input stream_input(bool first_layer, const uint8_t* gain) const;
  void attend(const wd_context& context, int layer) const;
  void run_dense_mlp(const wd_context& context, const Layer& layer) const;
  void run_block(const wd_context& context, int layer) const;

  measure::Device* device_;
  const StepWeights* weights_;
  const Decoder* decoder_;
  int hidden_;
  int tokens_;
  int context_;
  std::vector<measure::Memory> memory_;
  std::vector<uint8_t*> caches_;
  size_t workspace_bytes_;
  uint8_t *workspace_, *table_, *angles_, *ids_, *lengths_, *next_ids_, *expert_ids_;
  // The residual stream before attention and after it, and what the sublayers pass on.
  uint8_t *before_, *after_, *qkv_, *attended_, *normed_, *router_logits_, *neurons_, *mlp_output_, *logits_;
};

}  // namespace wd::bench
