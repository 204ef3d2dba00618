#pragma once

#include <cstddef>
#include <cstdint>

#include "base/numbers.h"
#include "ops/moe/views.h"

namespace wd {

// Cuts the caller's scratch memory into tensors, whose rows are aligned to 16 bytes. With no memory it only counts.
class Workspace {
 public:
  explicit Workspace(void* memory = nullptr) : memory_(static_cast<uint8_t*>(memory)) {}

  Rows take(int64_t rows, int64_t columns, wd_dtype dtype) {
    const int64_t stride = round_up<int64_t>(columns * dtype_bytes(dtype), 16);
    return {take_bytes(rows * stride), stride, dtype};
  }

  uint8_t* take_bytes(int64_t count) {
    uint8_t* start = memory_ == nullptr ? nullptr : memory_ + bytes_;
    bytes_ += static_cast<size_t>(round_up<int64_t>(count, 256));
    return start;
  }

  [[nodiscard]] size_t bytes() const { return bytes_; }  // taken so far

 private:
  uint8_t* memory_;
  size_t bytes_ = 0;
};

}  // namespace wd
