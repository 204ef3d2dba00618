#pragma once

#include <warpdecode/warpdecode.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "bench/packed_projection.h"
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
  enum class Role : uint8_t { kWeights, kScales, kZeroPoints, kGlobalScales, kBias, kExceptions };
  struct Tensor {
    size_t projection;
    Role role;
    int columns;  // of the projection
    size_t offset;
    size_t expert_bytes;
  };

  // `rules` has sizes, format and activation. `count` may be many layers' experts. The up matrix alone stands for a
  // dense one.
  ExpertsLayout(const wd_experts& rules, bool biases, size_t count, bool up_alone = false);

  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] double expert_bytes() const;  // after fill(), with an expert's share of the exception lists

  // Weights are bell-shaped, with scales that keep a projection's outputs the size of its inputs.
  // Packed BF16 repeats `sample` instead, if that is not empty.
  void fill(measure::Device& device, uint8_t* base, uint64_t seed, const Sample& sample);

  // Points `bound` at experts [first, first + count), which lie in one layer.
  void bind(const uint8_t* base, size_t first, int count, BoundExperts& bound) const;

  // Copies one expert to `host`, and points `bound` at the copy.
  void fetch(measure::Device& device, const uint8_t* base, size_t expert, std::vector<uint8_t>& host,
             BoundExperts& bound) const;

 private:
  [[nodiscard]] wd_matrices matrices_of(size_t projection, int experts) const;
  void add_projection(size_t projection);
  void pack(measure::Device& device, uint8_t* base, size_t projection, uint64_t seed, const Sample& sample);

  wd_experts rules_;
  bool biases_;
  size_t count_;
  wd_dtype scale_dtype_ = WD_DTYPE_DEFAULT;
  std::vector<Tensor> tensors_;
  std::map<size_t, PackedProjection> packed_;
  size_t bytes_ = 0;
  size_t expert_bytes_ = 0;
};

}  // namespace wd::bench
