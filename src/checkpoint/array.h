// A named, dense tensor in host memory.
#pragma once

#include <warpdecode/warpdecode.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "checkpoint/safetensors.h"

namespace wd::checkpoint {

class Array {
 public:
  // The memory is aligned to 64 bytes, and not cleared.
  Array(std::string name, Dtype dtype, Shape shape);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] Dtype dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] size_t bytes() const { return static_cast<size_t>(count_of(shape_) * bytes_of(dtype_)); }
  [[nodiscard]] uint8_t* data() const { return data_.get(); }

 private:
  struct Free {
    void operator()(uint8_t* data) const;
  };

  std::string name_;
  Dtype dtype_;
  Shape shape_;
  std::unique_ptr<uint8_t, Free> data_;
};

wd_dtype public_dtype(Dtype dtype);  // WD_DTYPE_DEFAULT for plain bytes

}  // namespace wd::checkpoint
