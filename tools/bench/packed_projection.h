// Packed BF16 cannot be drawn at random as other formats are: its exceptions must be those of real weights.
#pragma once

#include <warpdecode/quantize.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "measure/device.h"

namespace wd::bench {

using Sample = std::vector<uint16_t>;  // BF16 weights, to be repeated

Sample gaussian_sample(size_t weights, float deviation, uint64_t seed);
Sample read_sample(const std::string& path);  // raw and little-endian

// One projection of some layers that hold the same weights, and their exception lists.
class PackedProjection {
 public:
  // Repeats the sample, from `first_row` rows into it, and packs it into each layer's tensors. Each expert starts one
  // row later than the one before.
  PackedProjection(measure::Device& device, const wd_matrices& matrices, const Sample& sample, size_t first_row,
                   std::span<const wd_projection> layers);

  [[nodiscard]] size_t list_bytes() const { return host_list_.size(); }  // of a layer
  void bind_list(size_t layer, wd_projection& projection) const;
  void bind_host_list(wd_projection& projection) const;

 private:
  measure::Memory lists_{nullptr, nullptr};
  std::vector<uint8_t> host_list_;
};

}  // namespace wd::bench
