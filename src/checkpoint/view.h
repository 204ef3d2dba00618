// A matrix inside a stored tensor, and reading it into dense rows.
#pragma once

#include <cstdint>

#include "checkpoint/safetensors.h"

namespace wd::checkpoint {

// Positions and strides count elements.
struct View {
  const Tensor* tensor = nullptr;
  int64_t start = 0;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
};

View whole(const Tensor& tensor);  // as one row

// Writes [rows, columns] to `to`, which is aligned. `dtype` is the tensor's own, or one floating-point type for
// another. Whatever the layout, only a few megabytes are held besides `to`.
void read_view(const View& view, Dtype dtype, void* to);

}  // namespace wd::checkpoint
