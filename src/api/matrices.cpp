#include "api/matrices.h"

#include <limits>

#include "ops/moe/validate.h"

namespace wd {

wd_matrices checked_matrices(const wd_matrices* pointer) {
  const wd_matrices given = read_sized(pointer, "matrices");
  require_range(given.num_experts, 1, WD_MAX_EXPERTS, {"matrices", "num_experts"});
  require_range(given.rows, 1, WD_MAX_WIDTH, {"matrices", "rows"});
  require_range(given.columns, kOctet, WD_MAX_WIDTH, {"matrices", "columns"});
  require_multiple(given.columns, kOctet, {"matrices", "columns"});
  check_columns(format_info(given.format), given.columns, 0, "matrices");
  return given;
}

wd_layout layout_of(const wd_matrices& matrices, int32_t scale_dtype) {
  const FormatInfo& format = format_info(matrices.format);
  const int64_t experts = matrices.num_experts;
  wd_layout layout{};
  layout.weight_row_bytes = int64_t{matrices.columns} * format.bits / 8;
  layout.weight_bytes = experts * matrices.rows * layout.weight_row_bytes;
  layout.whole_blocks = 1;
  if (format.span == 0) return layout;

  const int block_width = block_columns(format, matrices.group_size);
  const wd_dtype dtype = checked_scale_dtype(format, scale_dtype, "layout");
  layout.scale_dtype = dtype;
  layout.scale_rows = ceil_div(matrices.rows, format.block_rows);
  layout.scale_columns = ceil_div(matrices.columns, block_width);
  layout.scale_bytes = experts * layout.scale_rows * layout.scale_columns * dtype_bytes(dtype);
  layout.zero_point_rows = format.zero_points ? ceil_div(matrices.rows, 8) : 0;
  layout.zero_point_bytes = experts * layout.zero_point_rows * layout.scale_columns * dtype_bytes(WD_I32);
  layout.global_scale_bytes = format.needs_global_scale ? experts * dtype_bytes(WD_F32) : 0;
  layout.exception_bytes = format.exceptions ? experts * matrices.rows * int64_t{sizeof(ExceptionRecord)} : 0;
  layout.whole_blocks = block_width == kWholeAxis || matrices.columns % block_width == 0 ? 1 : 0;
  return layout;
}

Plane checked_dense(const wd_dense* pointer, const wd_matrices& matrices, const char* name) {
  constexpr int64_t kBytes = dtype_bytes(WD_BF16);
  const wd_dense given = read_sized(pointer, name);
  require_pointer(given.data, kBytes, {name, "data"});
  const int64_t row_bytes = matrices.columns * kBytes;
  const int64_t row_stride = checked_stride(given.row_stride, row_bytes, row_bytes, kBytes, {name, "row_stride"});
  require_range(row_stride, row_bytes, std::numeric_limits<int32_t>::max(), {name, "row_stride"});
  return {static_cast<const uint8_t*>(given.data),
          checked_stride(given.expert_stride, matrices.rows * row_stride, row_bytes, kBytes, {name, "expert_stride"}),
          row_stride};
}

QuantizeJob job_for(const wd_matrices& matrices, const wd_projection* projection, const char* name) {
  const FormatInfo& format = format_info(matrices.format);
  const MatrixShape shape{format, matrices.group_size, matrices.rows, matrices.columns,
                          matrices.is_down != 0 ? NeuronAxis::kColumns : NeuronAxis::kRows};
  return {.format = format.id,
          .needs_global_scale = format.needs_global_scale,
          .first_expert = 0,
          .experts = matrices.num_experts,
          .matrix = checked_matrix(projection, shape, name),
          .dense = {}};
}

}  // namespace wd
