#pragma once

#include <warpdecode/warpdecode.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "measure/device.h"

namespace wd::bench {

// A wd_experts together with the projections that it points at.
struct BoundExperts {
  BoundExperts() = default;
  BoundExperts(const BoundExperts&) = delete;
  BoundExperts& operator=(const BoundExperts&) = delete;
  ~BoundExperts() = default;

  wd_experts experts{};
  std::array<wd_projection, 3> projections{};  // gate, up, down
};

// Where the tensors of a run of experts lie in one allocation. Each tensor is densely packed.
class ExpertsLayout {
 public:
  enum class Role : uint8_t { kWeights, kScales, kZeroPoints, kGlobalScales, kBias };
  struct Tensor {
    size_t projection;
    Role role;
    int columns;  // of the projection
    size_t offset;
    size_t expert_bytes;
  };

  // `rules` has sizes, format and activation. `count` may be many layers' experts.
  ExpertsLayout(const wd_experts& rules, bool biases, size_t count);

  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] size_t expert_bytes() const { return expert_bytes_; }
  [[nodiscard]] ExpertsLayout of_one_expert() const { return {rules_, biases_, 1}; }

  // Weights are bell-shaped, with scales that keep a projection's outputs the size of its inputs.
  void fill(measure::Device& device, uint8_t* base, uint64_t seed) const;

  // Points `bound` at experts [first, first + count).
  void bind(const uint8_t* base, size_t first, int count, BoundExperts& bound) const;

  // Copies one expert to host memory that is laid out as of_one_expert().
  void fetch(measure::Device& device, const uint8_t* base, size_t expert, uint8_t* host) const;

 private:
  void add_projection(size_t projection, int rows, int columns);

  wd_experts rules_;
  bool biases_;
  size_t count_;
  wd_dtype scale_dtype_ = WD_DTYPE_DEFAULT;
  std::vector<Tensor> tensors_;
  size_t bytes_ = 0;
  size_t expert_bytes_ = 0;
};

}  // namespace wd::bench
