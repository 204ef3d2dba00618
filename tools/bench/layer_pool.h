#pragma once

#include <warpdecode/warpdecode.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "bench/experts_layout.h"
#include "bench/presets.h"
#include "measure/device.h"

namespace wd::bench {

constexpr int kMaxLayers = 2048;

// Layers to take in turn so that `distance` bytes pass before any is read again, if each call reads `least_bytes`.
size_t layers_for_cold_reads(size_t distance, size_t least_bytes);

// Enough random layers of one shape, in one allocation, that a caller who takes them in turn finds each one cold.
class LayerPool {
 public:
  // Without `whole_block`, the layers have no router and no shared expert. `sample` is for packed BF16.
  LayerPool(measure::Device& device, const Model& model, bool whole_block, uint64_t seed, const Sample& sample = {});

  [[nodiscard]] measure::Device& device() const { return *device_; }
  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] int layers() const { return layers_; }
  [[nodiscard]] bool cold() const { return cold_; }  // false for a layer so tiny that kMaxLayers are too few
  [[nodiscard]] std::span<const uint8_t> memory() const { return {memory_.get(), bytes_}; }
  [[nodiscard]] const wd_block& block(int layer) const { return blocks_[layer].block; }

  // What a call reads if its tokens choose this many distinct experts.
  [[nodiscard]] double bytes_read(double distinct_experts) const;

  // Every layer has the same router and shared gate. These are host copies; null where there is none.
  [[nodiscard]] const wd_router* host_router() const { return host_.block.router; }
  [[nodiscard]] const void* host_shared_gate() const { return host_.block.shared_gate; }

  struct HostExpert {
    std::vector<uint8_t> bytes;
    BoundExperts bound;
  };
  static constexpr int kSharedExpert = -1;
  void fetch(int layer, int expert, HostExpert& host) const;

 private:
  struct BoundBlock {
    BoundExperts experts, shared;
    wd_router router{};
    wd_block block{};
  };

  void allocate();
  void add_layer(int layer);
  [[nodiscard]] uint8_t* shared_base() const { return memory_.get() + routed_.bytes(); }

  measure::Device* device_;
  Model model_;
  std::vector<uint8_t> gates_;
  int layers_ = 1;
  bool cold_ = true;
  ExpertsLayout routed_;
  std::optional<ExpertsLayout> shared_;
  size_t bytes_ = 0;
  measure::Memory memory_{nullptr, nullptr};
  BoundBlock host_;
  std::deque<BoundBlock> blocks_;
};

}  // namespace wd::bench
