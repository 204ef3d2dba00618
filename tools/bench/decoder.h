// What a whole model has around its MoE blocks.
#pragma once

#include <warpdecode/step.h>

#include <string>
#include <vector>

#include "checkpoint/model.h"

namespace wd::bench {

enum class HeadNorms : uint8_t { kNone, kEachHead, kAllHeads };

struct Decoder {
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int vocabulary = 0;
  HeadNorms norms = HeadNorms::kNone;
  int rotary_size = 0;  // 0 for the whole head
  bool qkv_bias = false;
  bool output_bias = false;
  bool sinks = false;
  int window = 0;
  std::vector<bool> sliding{};  // the layers that have the window, as a pattern that repeats
  int dense_layers = 0;         // the first ones have an MLP in place of the block
  int dense_intermediate = 0;
  checkpoint::Quantization format{};  // of attention and the dense MLPs

  [[nodiscard]] int window_of(int layer) const {
    return !sliding.empty() && sliding[layer % sliding.size()] ? window : 0;
  }
};

// `name` is a preset, a config file or a checkpoint's folder, and `model` what it says of the blocks. Throws for a
// model whose layers are not made of the library's operations.
Decoder decoder_of(const std::string& name, const checkpoint::Model& model);

}  // namespace wd::bench
