// Copies what a stage needs for each row besides its weights: scales, zero points, exceptions and extras.
#pragma once

#include "cuda/ring_queue.cuh"

namespace wd::cuda {

// A lane brings the notes of one row of each strip, in the aligned vectors that hold them.
template <class Codec, int MostStrips>
class NoteCopier {
 public:
  __device__ NoteCopier(const RingPhase& phase, const Stage& stage) : phase_(phase), stage_(stage) {}

  __device__ __forceinline__ void copy() const {
    const int expert = stage_.band.group.expert();
    const int column = stage_.span.first_unit * kUnitColumns;
    const int first = matrix_.block_column(column);
    const int blocks =
        matrix_.block_column(min(column + stage_.span.units * kUnitColumns, matrix_.columns) - 1) + 1 - first;
    const int second = stage_.order.second_note;
    if constexpr (Codec::kScaled) {
      const int size = phase_.scale_bytes;
      copy_note<2>(kScalesNote, 0, first * size, blocks * size,
                   [&](int row) { return matrix_.scale_row(expert, row); });
    }
    if constexpr (Codec::kZeroPoints)
      copy_note<2>(kZeroPointsNote, second, first * 4, blocks * 4,
                   [&](int row) { return matrix_.zero_points.at(expert, row / 8); });
    if constexpr (Codec::kExceptions)
      copy_note<1>(kExceptionsNote, second, 0, 8, [&](int row) { return matrix_.exceptions.records.at(expert, row); });
    if (!stage_.span.last || !phase_.has_extras) return;
    const int end = stage_.order.notes_pitch;
    if (matrix_.bias.data != nullptr)
      copy_note<1>(kBiasNote, end - 32, 0, dtype_bytes(matrix_.bias_dtype),
                   [&](int row) { return matrix_.bias.at(expert, row); });
    if (matrix_.global_scales.data != nullptr)
      copy_note<1>(kGlobalScaleNote, end - 16, 0, 4, [&](int) { return matrix_.global_scales.at(expert, 0); });
  }

 private:
  static constexpr int kUnitColumns = unit_columns(Codec::Element::kBits);

  // Copies `bytes` from `skip` on, of what source(row) points at, and enters where that pointer would have landed. The
  // strips go side by side, so that their arithmetic overlaps. Vectors is 1 where one is sure to be enough.
  template <int Vectors, class Source>
  __device__ __forceinline__ void copy_note(RowNote note, int offset, int skip, int bytes, const Source& source) const {
    const int first_row = stage_.band.row + lane_index() - (phase_.gated ? half_ * phase_.strip_rows : 0);
    const uint32_t first_place = stage_.order.notes + lane_index() * stage_.order.notes_pitch + offset;
    const int strip_bytes = phase_.box_rows() * stage_.order.notes_pitch;
    const uint8_t* from[MostStrips];
    int left[MostStrips];
#pragma unroll
    for (int strip = 0; strip < MostStrips; ++strip) {
      const uint8_t* start = source(min(first_row + strip * phase_.strip_rows, matrix_.rows - 1)) + uint32_t(skip);
      const uint32_t lead = reinterpret_cast<uintptr_t>(start) % 16;
      from[strip] = start - lead;
      const bool exists = strip <= MostStrips / 2 || strip < stage_.band.strips;
      left[strip] = exists ? lead + bytes : 0;
      const uint32_t entry = stage_.span.note_tables + strip * phase_.note_table_bytes + note_entry(note, lane_index());
      if (exists) shared_at<uint32_t>(entry) = first_place + strip * strip_bytes + lead - skip;
    }
#pragma unroll 1
    for (int done = 0; done < (Vectors == 1 ? 1 : bytes + 15); done += 16 * Vectors) {
#pragma unroll
      for (int i = 0; i < MostStrips * Vectors; ++i) {
        const int strip = i / Vectors;
        const int at = done + i % Vectors * 16;
        copy_bytes_async(shared_address(first_place + strip * strip_bytes + at), from[strip] + at,
                         min(16, left[strip] - at));
      }
    }
  }

  const RingPhase& phase_;
  const Stage& stage_;
  const int half_ = 2 * lane_index() >= phase_.box_rows();
  const Matrix& matrix_ = phase_.halves[half_];
};

}  // namespace wd::cuda
