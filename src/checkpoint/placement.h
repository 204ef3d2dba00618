// Where one expert's projection lies in the tensors that store it.
#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/view.h"

namespace wd::checkpoint {

// The defaults describe a tensor that holds one matrix and nothing else.
struct Placement {
  int experts = 0;  // the size of the leading axis, if there is one
  int expert = 0;
  int parts = 1;  // 2 where gate and up are fused along N
  int part = 0;
  bool interleaved = false;
  bool transposed = false;

  [[nodiscard]] Placement turned() const {
    Placement other = *this;
    other.transposed = !transposed;
    return other;
  }

  // The shape of a tensor in which each matrix is [rows, columns].
  [[nodiscard]] Shape stored_shape(int64_t rows, int64_t columns) const;

  // Empty if the tensor has another shape. Axes of size 1 do not count.
  [[nodiscard]] std::optional<View> view(const Tensor& tensor, int64_t rows, int64_t columns) const;

  // One value for the matrix, which it may share with the other part or with all experts.
  [[nodiscard]] std::optional<View> scalar(const Tensor& tensor) const;
};

}  // namespace wd::checkpoint
