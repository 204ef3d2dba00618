#include "cuda/experts/ring/phase.h"

#include <algorithm>

#include "format/formats.h"

namespace wd {
namespace {

void find_part_vectors(RingPhase& phase, const FormatInfo& format, int experts) {
  phase.first_expert_in_part_vector = experts;
  for (int half = 0; half < 2; ++half) {
    const Matrix& matrix = phase.halves[half];
    const auto find = [&](RowField field, const Plane& plane, int last_row, int row_bytes) {
      if (plane.data == nullptr) return;
      const uint8_t* end = plane.at(experts - 1, last_row) + row_bytes;
      const auto part = static_cast<int64_t>(reinterpret_cast<uintptr_t>(end) % 16);
      if (part == 0) return;
      phase.part_vectors[half][field] = end - part;
      const int reaching = plane.expert_stride > 0 ? static_cast<int>(ceil_div(part, plane.expert_stride)) : experts;
      phase.first_expert_in_part_vector = std::min(phase.first_expert_in_part_vector, experts - reaching);
    };
    const int last_row = matrix.rows - 1;
    const int blocks = matrix.block_column(matrix.columns - 1) + 1;
    find(kScalesField, matrix.scales, (last_row + matrix.row_offset) >> matrix.block_rows_log2,
         blocks * phase.scale_bytes);
    if (format.zero_points) find(kZeroPointsField, matrix.zero_points, last_row / 8, blocks * phase.zero_point_bytes);
    if (format.exceptions) find(kExceptionsField, matrix.exceptions.records, last_row, sizeof(ExceptionRecord));
    find(kBiasField, matrix.bias, last_row, dtype_bytes(matrix.bias_dtype));
    find(kGlobalScaleField, matrix.global_scales, 0, sizeof(float));
  }
}

}  // namespace

bool has_quarter_scales(const Experts& experts) {
  const auto has_them = [](const Matrix& matrix) {
    return int64_t{1} << matrix.block_columns_log2 >= kFourBitQuarterColumns &&
           matrix.column_offset % kFourBitQuarterColumns == 0;
  };
  return has_them(experts.up) && has_them(experts.down) && (!experts.activation.gated() || has_them(experts.gate));
}

RingPhase describe_phase(const Experts& experts, RingPhaseIndex index) {
  const FormatInfo& format = format_info(experts.format);
  RingPhase phase{};
  phase.gated = index == kGateUpPhase && experts.activation.gated();
  const Matrix& high = phase.halves[1] = index == kGateUpPhase ? experts.up : experts.down;
  const Matrix& low = phase.halves[0] = phase.gated ? experts.gate : high;
  phase.has_extras = !is_plain(low) || !is_plain(high) || experts.weight_on_input;
  phase.shares_sectors = low.weights.row_stride % kBoxBytes != 0;
  phase.steps = low.columns / kRingStepColumns;
  phase.units = ceil_div(low.columns, unit_columns(format.bits));
  phase.scale_bytes = format.span == 0 ? 0 : dtype_bytes(low.scale_dtype);
  phase.zero_point_bytes = format.zero_points ? 4 : 0;
  phase.exception_bytes = format.exceptions ? 16 : 0;
  const bool has_second = format.zero_points || format.exceptions;
  const int metadata = phase.has_extras ? kRowFields : (format.span == 0 ? 0 : 1) + (has_second ? 1 : 0);
  phase.field_table_bytes = metadata * kFieldTableBytes;
  find_part_vectors(phase, format, experts.count);
  return phase;
}

}  // namespace wd
