// Reading what a plan lists, and pointing the library's structs at it.
#pragma once

#include <warpdecode/warpdecode.h>

#include <array>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/array.h"
#include "checkpoint/model.h"
#include "checkpoint/plan.h"

namespace wd::checkpoint {

// `progress` hears the bytes loaded so far, and their total.
using Progress = std::function<void(int64_t done, int64_t total)>;
std::vector<Array> load_arrays(const Plan& plan, const Progress& progress = {});

// Where the library is to read an array: its own memory, or a copy on a GPU.
using AddressOf = std::function<const void*(const Array&)>;
const void* host_address(const Array& array);

// A wd_block and the structs that it points at. With no arrays, it has only sizes and rules.
class BoundBlock {
 public:
  BoundBlock(const Model& model, const MoeLayer& layer, std::span<const Array> arrays = {},
             const AddressOf& address_of = host_address);
  BoundBlock(const BoundBlock&) = delete;
  BoundBlock& operator=(const BoundBlock&) = delete;
  ~BoundBlock() = default;

  [[nodiscard]] const wd_block& block() const { return block_; }

 private:
  wd_router router_;
  wd_experts experts_;
  wd_experts shared_;
  std::array<wd_projection, 3> expert_projections_{};
  std::array<wd_projection, 3> shared_projections_{};
  wd_block block_{};
};

}  // namespace wd::checkpoint
