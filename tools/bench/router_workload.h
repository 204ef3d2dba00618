#pragma once

#include <warpdecode/warpdecode.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "bench/error_check.h"
#include "bench/presets.h"
#include "measure/device.h"

namespace wd::bench {

// Enough copies of one random router that a caller who takes them in turn finds each one cold.
class RouterPool {
 public:
  RouterPool(measure::Device& device, Model model, uint64_t seed);

  [[nodiscard]] measure::Device& device() const { return *device_; }
  [[nodiscard]] int top_k() const { return top_k_; }
  [[nodiscard]] int layers() const { return static_cast<int>(routers_.size()); }
  [[nodiscard]] bool cold() const { return cold_; }
  [[nodiscard]] std::span<const uint8_t> memory() const { return {memory_.get(), routers_.size() * stride()}; }
  [[nodiscard]] size_t bytes_read() const { return gates_.size(); }
  [[nodiscard]] const wd_router& router(int layer) const { return routers_[layer]; }
  [[nodiscard]] const wd_router& host_router() const { return host_router_; }

 private:
  [[nodiscard]] size_t stride() const { return round_up(gates_.size(), measure::kMemoryAlignment); }

  measure::Device* device_;
  int top_k_;
  bool cold_ = true;
  std::vector<uint8_t> gates_;
  wd_router host_router_{};
  measure::Memory memory_{nullptr, nullptr};
  std::vector<wd_router> routers_;
};

// The tensors of a run of wd_route calls. There are too many calls for each to have its own, so they take turns over a
// few batches.
class RouterWorkload {
 public:
  RouterWorkload(const RouterPool& pool, int tokens, uint64_t seed);

  // Adds the stream and the workspace to `context`. Throws a Refusal if the library does not take the call.
  void run(wd_context context, int call) const;

  void poison_outputs() const;

  // Of one token of each batch, as a weight for every expert. NaN if any token has an id out of range.
  [[nodiscard]] Accuracy accuracy() const;

  static constexpr int kBatches = 4;

 private:
  [[nodiscard]] size_t pairs() const { return kBatches * tokens_ * pool_->top_k(); }

  const RouterPool* pool_;
  size_t tokens_;
  size_t workspace_bytes_ = 0;
  std::vector<uint16_t> host_x_;
  measure::Memory x_, ids_, weights_, workspace_;
};

}  // namespace wd::bench
