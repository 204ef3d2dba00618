#include "checkpoint/view.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "checkpoint/array.h"
#include "format/dtype.h"

namespace wd::checkpoint {
namespace {

constexpr int64_t kTileBytes = int64_t{4} << 20;
constexpr int64_t kTileColumns = 64;  // of a transposed view: a cache line of each stays in L1 while rows are written

template <class Move>
void for_each_element(const View& tile, int64_t target_stride, const Move& move) {
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t column = 0; column < tile.columns; ++column) {
      move(row * tile.row_stride + column * tile.column_stride, row * target_stride + column);
    }
  }
}

template <int64_t Bytes>
void copy_elements(const View& tile, const uint8_t* from, uint8_t* to, int64_t target_stride) {
  for_each_element(tile, target_stride, [&](int64_t source, int64_t target) {
    std::memcpy(to + target * Bytes, from + source * Bytes, Bytes);
  });
}

void convert_elements(const View& tile, const uint8_t* from, Dtype dtype, uint8_t* to, int64_t target_stride) {
  const wd_dtype source_type = public_dtype(tile.tensor->dtype);
  const wd_dtype target_type = public_dtype(dtype);
  for_each_element(tile, target_stride, [&](int64_t source, int64_t target) {
    store_float(to + target * dtype_bytes(target_type), target_type,
                load_float(from + source * dtype_bytes(source_type), source_type));
  });
}

void read_span(const View& view, void* to, int64_t elements) {
  const int64_t bytes = bytes_of(view.tensor->dtype);
  view.tensor->file->read(view.tensor->offset + view.start * bytes, elements * bytes, to);
}

void read_tile(const View& tile, std::vector<uint8_t>& scratch, Dtype dtype, uint8_t* to, int64_t target_stride) {
  const int64_t span = (tile.rows - 1) * tile.row_stride + (tile.columns - 1) * tile.column_stride + 1;
  const int bytes = bytes_of(tile.tensor->dtype);
  scratch.resize(std::max(scratch.size(), static_cast<size_t>(span * bytes)));
  read_span(tile, scratch.data(), span);
  if (dtype != tile.tensor->dtype) {
    convert_elements(tile, scratch.data(), dtype, to, target_stride);
    return;
  }
  if (bytes == 1) copy_elements<1>(tile, scratch.data(), to, target_stride);
  if (bytes == 2) copy_elements<2>(tile, scratch.data(), to, target_stride);
  if (bytes == 4) copy_elements<4>(tile, scratch.data(), to, target_stride);
  if (bytes == 8) copy_elements<8>(tile, scratch.data(), to, target_stride);
}

}  // namespace

View whole(const Tensor& tensor) { return {.tensor = &tensor, .columns = count_of(tensor.shape)}; }

void read_view(const View& view, Dtype dtype, void* to) {
  const bool dense =
      (view.columns == 1 || view.column_stride == 1) && (view.rows == 1 || view.row_stride == view.columns);
  if (dense && dtype == view.tensor->dtype) {
    read_span(view, to, view.rows * view.columns);
    return;
  }
  const int64_t budget = kTileBytes / bytes_of(view.tensor->dtype);
  const auto fitting = [&](int64_t stride) { return std::max<int64_t>(budget / std::max<int64_t>(stride, 1), 1); };
  const bool transposed = view.rows > 1 && view.column_stride > view.row_stride;
  const int64_t tile_rows = fitting(view.row_stride);
  const int64_t tile_columns = std::min(fitting(view.column_stride), transposed ? kTileColumns : budget);

  std::vector<uint8_t> scratch;
  for (int64_t row = 0; row < view.rows; row += tile_rows) {
    for (int64_t column = 0; column < view.columns; column += tile_columns) {
      View tile = view;
      tile.start += row * view.row_stride + column * view.column_stride;
      tile.rows = std::min(tile_rows, view.rows - row);
      tile.columns = std::min(tile_columns, view.columns - column);
      uint8_t* target = static_cast<uint8_t*>(to) + (row * view.columns + column) * bytes_of(dtype);
      read_tile(tile, scratch, dtype, target, view.columns);
    }
  }
}

}  // namespace wd::checkpoint
