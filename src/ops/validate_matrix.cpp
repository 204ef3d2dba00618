#include <bit>
#include <limits>

#include "base/error.h"
#include "ops/arguments.h"
#include "ops/moe/validate.h"

namespace wd {
namespace {

constexpr int64_t kWordBytes = 4;

struct PlaneSource {
  const void* data;
  int64_t expert_stride;
  int64_t row_stride;
  const char* data_name;
  const char* expert_stride_name;
  const char* row_stride_name;
};

Plane checked_plane(const PlaneSource& source, int64_t rows, int64_t row_bytes, int64_t alignment, const char* owner) {
  require_pointer(source.data, alignment, {owner, source.data_name});
  const int64_t row_stride =
      checked_stride(source.row_stride, row_bytes, row_bytes, alignment, {owner, source.row_stride_name});
  require_range(row_stride, row_bytes, std::numeric_limits<int32_t>::max(), {owner, source.row_stride_name});
  const int64_t expert_stride =
      checked_stride(source.expert_stride, rows * row_stride, row_bytes, alignment, {owner, source.expert_stride_name});
  return {static_cast<const uint8_t*>(source.data), expert_stride, row_stride};
}

void add_scales(Matrix& matrix, const wd_projection& given, const MatrixShape& shape, const char* name) {
  const FormatInfo& format = shape.format;
  const int block_width = block_columns(format, shape.group_size);
  matrix.block_rows_log2 = std::countr_zero(static_cast<uint32_t>(format.block_rows));
  matrix.block_columns_log2 = std::countr_zero(static_cast<uint32_t>(block_width));
  if (shape.neuron_axis == NeuronAxis::kRows) {
    matrix.row_offset = given.shard_offset % format.block_rows;
  } else if (block_width != kWholeAxis) {
    matrix.column_offset = given.shard_offset % block_width;
  }

  matrix.scale_dtype = checked_scale_dtype(format, given.scale_dtype, name);
  const int64_t scale_bytes = dtype_bytes(matrix.scale_dtype);
  const int64_t grid_rows = ceil_div(shape.rows + matrix.row_offset, format.block_rows);
  const int64_t grid_columns = matrix.block_column(shape.columns - 1) + 1;
  matrix.scales = checked_plane({given.scales, given.scale_expert_stride, given.scale_row_stride, "scales",
                                 "scale_expert_stride", "scale_row_stride"},
                                grid_rows, grid_columns * scale_bytes, scale_bytes, name);
  if (!format.zero_points) return;
  matrix.zero_points = checked_plane({given.zero_points, given.zero_expert_stride, given.zero_row_stride, "zero_points",
                                      "zero_expert_stride", "zero_row_stride"},
                                     ceil_div(shape.rows, 8), grid_columns * kWordBytes, kWordBytes, name);
}

void add_exceptions(Matrix& matrix, const wd_projection& given, const MatrixShape& shape, const char* name) {
  constexpr int64_t kRecordBytes = sizeof(ExceptionRecord);
  constexpr int64_t kLongestList = kWordBytes * std::numeric_limits<uint32_t>::max();
  const int first_column = shape.neuron_axis == NeuronAxis::kColumns ? given.shard_offset : 0;
  check_columns(shape.format, shape.columns, first_column, name);
  require_range(given.exception_list_bytes, 0, kLongestList, {name, "exception_list_bytes"});
  require_multiple(given.exception_list_bytes, kWordBytes, {name, "exception_list_bytes"});
  if (given.exception_list_bytes != 0) require_pointer(given.exception_list, kWordBytes, {name, "exception_list"});
  matrix.exceptions = {
      .records = checked_plane({given.exceptions, given.exception_expert_stride, given.exception_row_stride,
                                "exceptions", "exception_expert_stride", "exception_row_stride"},
                               shape.rows, kRecordBytes, kRecordBytes, name),
      .list = given.exception_list_bytes != 0 ? static_cast<const uint32_t*>(given.exception_list) : nullptr,
      .list_size = static_cast<uint32_t>(given.exception_list_bytes / kWordBytes),
      .first_column = static_cast<uint32_t>(first_column),
      .columns = static_cast<uint32_t>(shape.columns)};
}

}  // namespace

void check_columns(const FormatInfo& format, int columns, int first_column, const char* owner) {
  require(columns % format.column_multiple == 0, "{} has {} columns; {} needs a multiple of {}", owner, columns,
          format.name, format.column_multiple);
  require(first_column % format.column_multiple == 0, "{}.shard_offset is {}; {} needs a multiple of {}", owner,
          first_column, format.name, format.column_multiple);
  require(!format.exceptions || first_column + columns <= kWidestPackedRow, "{} ends at column {}; {} takes at most {}",
          owner, first_column + columns, format.name, kWidestPackedRow);
}

wd_dtype checked_scale_dtype(const FormatInfo& format, int32_t dtype, const char* owner) {
  const Field field{owner, "scale_dtype"};
  return format.scale_dtype == WD_DTYPE_DEFAULT ? checked_dtype(dtype, {WD_F32, WD_BF16, WD_F16, WD_E8M0}, field)
                                                : checked_dtype(dtype, {format.scale_dtype}, field);
}

Matrix checked_matrix(const wd_projection* projection, const MatrixShape& shape, const char* name) {
  const wd_projection given = read_sized(projection, name);
  const FormatInfo& format = shape.format;
  require_range(given.shard_offset, 0, WD_MAX_WIDTH, {name, "shard_offset"});
  require_multiple(given.shard_offset, 8, {name, "shard_offset"});
  require(format.span != 0 || given.scales == nullptr, "{}.scales is set, but {} has no scales", name, format.name);
  require(format.zero_points || given.zero_points == nullptr, "{}.zero_points is set, but {} has no zero points", name,
          format.name);
  require(format.exceptions || (given.exceptions == nullptr && given.exception_list == nullptr),
          "{}.exceptions or its list is set, but {} has no exceptions", name, format.name);

  Matrix matrix{};
  if (format.exceptions) add_exceptions(matrix, given, shape, name);
  matrix.rows = shape.rows;
  matrix.columns = shape.columns;
  matrix.weights =
      checked_plane({given.weights, given.expert_stride, given.row_stride, "weights", "expert_stride", "row_stride"},
                    shape.rows, int64_t{shape.columns} * format.bits / 8, kWordBytes, name);
  if (format.span != 0) add_scales(matrix, given, shape, name);
  if (given.global_scales != nullptr) {
    matrix.global_scales =
        checked_plane({given.global_scales, given.global_scale_stride, 0, "global_scales", "global_scale_stride", ""},
                      1, kWordBytes, kWordBytes, name);
  }
  if (given.bias != nullptr) {
    matrix.bias_dtype = checked_dtype(given.bias_dtype, {WD_BF16, WD_F16, WD_F32}, {name, "bias_dtype"});
    const int64_t bytes = dtype_bytes(matrix.bias_dtype);
    matrix.bias = checked_plane(
        {given.bias, given.bias_expert_stride, given.bias_stride, "bias", "bias_expert_stride", "bias_stride"},
        shape.rows, bytes, bytes, name);
  }
  return matrix;
}

}  // namespace wd
