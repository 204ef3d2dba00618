// Copies what a stage needs for each row besides its weights: scales, zero points, exceptions and extras.
#pragma once

#include "cuda/experts/ring/queue.cuh"

namespace wd::cuda {

// A lane brings the metadata of one row of each strip, in the aligned vectors that hold them. A lone warp does this for
// a whole block, so every instruction here counts.
template <class Codec>
class MetadataCopier {
 public:
  __device__ explicit MetadataCopier(const RingPhase& phase) : phase_(phase) {}

  __device__ __forceinline__ void copy(const Stage& stage) const {
    if (stage.band.group.expert() < phase_.first_expert_in_part_vector) {
      copy_strips<false>(stage);
    } else {
      copy_strips<true>(stage);
    }
  }

 private:
  static constexpr int kUnitColumns = unit_columns(Codec::Element::kBits);

  static __device__ const uint8_t* row_of(const uint8_t* first, const Plane& plane, int row) {
    return offset_by(first, row, static_cast<int>(plane.row_stride));
  }

  template <bool NearEnd>
  __device__ __forceinline__ void copy_strips(const Stage& stage) const {
    const int expert = stage.band.group.expert();
    const int column = stage.span.first_unit * kUnitColumns;
    const int first = matrix_.block_column(column);
    const int blocks =
        matrix_.block_column(min(column + stage.span.units * kUnitColumns, matrix_.columns) - 1) + 1 - first;
    const int size = Codec::kScaleDtype == WD_DTYPE_DEFAULT ? phase_.scale_bytes : dtype_bytes(Codec::kScaleDtype);
    const Plane& seconds = Codec::kZeroPoints ? matrix_.zero_points : matrix_.exceptions.records;
    const uint8_t* first_scale = matrix_.scales.at(expert, 0) + uint32_t(first * size);
    const uint8_t* first_second = seconds.at(expert, 0) + uint32_t(Codec::kZeroPoints ? first * 4 : 0);
    const bool has_extras = stage.span.last && phase_.has_extras;
    const int pitch = stage.order.metadata_pitch;
    int row = stage.band.row + lane_row_;
    uint32_t place = stage.order.metadata + lane_index() * pitch;
    uint32_t table = stage.span.field_tables + field_entry(kScalesField, lane_index());
#pragma unroll 1
    for (int left = stage.band.strips; left > 0; --left) {
      const uint32_t second = place + stage.order.second_field;
      if constexpr (Codec::kScaled) {
        const uint8_t* scales =
            row_of(first_scale, matrix_.scales, (row + matrix_.row_offset) >> matrix_.block_rows_log2);
        copy_field<NearEnd>(kScalesField, table, place, scales, blocks * size, first * size);
      }
      if constexpr (Codec::kZeroPoints) {
        // Eight rows share their words.
        copy_field<NearEnd>(kZeroPointsField, table, second - lane_index() % 8 * pitch,
                            row_of(first_second, seconds, row >> 3), lane_index() % 8 == 0 ? blocks * 4 : -kVectorBytes,
                            first * 4);
      }
      if constexpr (Codec::kExceptions)
        copy_value<NearEnd>(kExceptionsField, table, second, row_of(first_second, seconds, row),
                            sizeof(ExceptionRecord));
      if (has_extras) copy_extras<NearEnd>(table, place + pitch, expert, row);
      row += phase_.strip_rows;
      place += phase_.box_rows() * pitch;
      table += phase_.field_table_bytes;
    }
  }

  template <bool NearEnd>
  __device__ __forceinline__ void copy_extras(uint32_t table, uint32_t end, int expert, int row) const {
    // With exceptions to copy as well, there are no registers for these planes.
    const Matrix& matrix = Codec::kExceptions ? phase_.halves[half_] : matrix_;
    if (matrix.bias.data != nullptr)
      copy_value<NearEnd>(kBiasField, table, end - 32, matrix.bias.at(expert, row), dtype_bytes(matrix.bias_dtype));
    if (matrix.global_scales.data != nullptr)
      copy_value<NearEnd>(kGlobalScaleField, table, end - 16, matrix.global_scales.at(expert, 0), sizeof(float));
  }

  // Enters where a row's field would start, of which `start` lies `skip` bytes in, and returns the vector that holds
  // that.
  static __device__ __forceinline__ const uint8_t* enter(RowField field, uint32_t table, uint32_t place,
                                                         const uint8_t* start, int skip) {
    shared_at<uint32_t>(table + field * kFieldTableBytes) = place + lead_of(start) - skip;
    return reinterpret_cast<const uint8_t*>(reinterpret_cast<uintptr_t>(start) & -uintptr_t{kVectorBytes});
  }
  static __device__ int lead_of(const uint8_t* start) { return reinterpret_cast<uintptr_t>(start) % kVectorBytes; }

  template <bool NearEnd>
  __device__ __forceinline__ void copy_value(RowField field, uint32_t table, uint32_t place, const uint8_t* start,
                                             int bytes) const {
    const uint8_t* from = enter(field, table, place, start, 0);
    if constexpr (NearEnd) return copy_near_end(field, place, from, lead_of(start) + bytes);
    copy_cached_async(shared_address(place), from, true);
  }

  template <bool NearEnd>
  __device__ __forceinline__ void copy_field(RowField field, uint32_t table, uint32_t place, const uint8_t* start,
                                             int bytes, int skip) const {
    const uint8_t* from = enter(field, table, place, start, skip);
    const int end = lead_of(start) + bytes;
    if constexpr (NearEnd) return copy_near_end(field, place, from, end);
    const auto copy_vectors = [&](int first, int count) {
#pragma unroll
      for (int i = 0; i < count * kVectorBytes; i += kVectorBytes)
        copy_cached_async(shared_address(place + first) + i, from + first + i, i < end - first);
    };
    copy_vectors(0, 2);
#pragma unroll 1
    for (int at = 2 * kVectorBytes; at < end; at += 4 * kVectorBytes) copy_vectors(at, 4);
  }

  // Names no byte beyond the tensor.
  __device__ __forceinline__ void copy_near_end(RowField field, uint32_t place, const uint8_t* from, int end) const {
    int at = 0;
#pragma unroll 1
    for (; at < end && from + at != phase_.part_vectors[half_][field]; at += kVectorBytes)
      copy_cached_async(shared_address(place + at), from + at, true);
#pragma unroll 1
    for (; at + 4 <= end; at += 4) copy_4_async(shared_address(place + at), from + at, true);
#pragma unroll 1
    for (; at < end; ++at) shared_at<uint8_t>(place + at) = load_global(from + at);
  }

  static constexpr int kVectorBytes = 16;

  const RingPhase& phase_;
  const int half_ = 2 * lane_index() >= phase_.box_rows();
  const int lane_row_ = lane_index() - (phase_.gated ? half_ * phase_.strip_rows : 0);
  const Matrix matrix_ = phase_.halves[half_];
};

}  // namespace wd::cuda
