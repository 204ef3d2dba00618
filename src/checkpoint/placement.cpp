#include "checkpoint/placement.h"

#include <vector>

namespace wd::checkpoint {
namespace {

// gpt-oss gives each block of 32 four-bit codes an axis of its own.
constexpr int64_t kBlockBytes = 16;

Shape squeezed(Shape shape) {
  if (shape.size() == 4 && shape[3] == kBlockBytes) shape = {shape[0], shape[1], shape[2] * kBlockBytes};
  std::erase(shape, 1);
  return shape;
}

}  // namespace

Shape Placement::stored_shape(int64_t rows, int64_t columns) const {
  Shape shape = transposed ? Shape{columns, rows * parts} : Shape{rows * parts, columns};
  if (experts > 0) shape.insert(shape.begin(), experts);
  return shape;
}

std::optional<View> Placement::view(const Tensor& tensor, int64_t rows, int64_t columns) const {
  if (squeezed(tensor.shape) != squeezed(stored_shape(rows, columns))) return std::nullopt;
  const int64_t row_step = transposed ? 1 : columns;
  const int64_t first_row = interleaved ? part : part * rows;
  return View{.tensor = &tensor,
              .start = expert * rows * parts * columns + first_row * row_step,
              .rows = rows,
              .columns = columns,
              .row_stride = interleaved ? parts * row_step : row_step,
              .column_stride = transposed ? rows * parts : 1};
}

std::optional<View> Placement::scalar(const Tensor& tensor) const {
  if (count_of(tensor.shape) == 1) return View{.tensor = &tensor};
  if (squeezed(tensor.shape) == Shape{experts})
    return experts == 0 ? std::nullopt : std::optional(View{&tensor, expert});
  return view(tensor, 1, 1);
}

}  // namespace wd::checkpoint
