// The three warps that fill stages, with the weights, the rows' notes and the inputs. Everything that a team reads
// comes through the ring, since a load of its own would queue behind a ring's worth of requests.
//
// A lone warp runs an instruction in about five cycles, so each does what it can before the stage's bytes are free.
#pragma once

#include "cuda/ring_queue.cuh"
#include "cuda/tensor_map.h"

namespace wd::cuda {

// In shared memory a strip is a run of boxes, each 128 bytes of all its rows.
template <int Bits, int Matrices>
__device__ __forceinline__ void copy_weights(const RingPhase& phase, const Stage& stage, const CUtensorMap* maps,
                                             uint32_t barrier, uint64_t policy) {
  const int box_bytes = phase.box_rows() * kBoxBytes;
  const int expert = stage.band.group.expert();
  const int first_byte = stage.span.first_unit * unit_bytes(Bits);
  const int end_byte = first_byte + stage.span.units * unit_bytes(Bits);
  const int count = stage.band.strips * stage.span.units;
  const int row_bytes = phase.steps * (kRingStepColumns * Bits / 8);
  const int boxes_bytes = min(end_byte, (row_bytes + kBoxBytes - 1) & -kBoxBytes) - first_byte;
  arrive_expecting(barrier, stage.band.strips * Matrices * phase.strip_rows * boxes_bytes);
  uint32_t to = shared_address(stage.span.weights);
  int row = stage.band.row;
  int byte = first_byte;
#pragma unroll 1
  for (int unit = 0; unit < count; ++unit) {
#pragma unroll
    for (int box = 0; box < unit_bytes(Bits) / kBoxBytes; ++box, to += box_bytes, byte += kBoxBytes) {
#pragma unroll
      for (int half = 0; half < Matrices; ++half) {
        if (box == 0 || byte < row_bytes)
          copy_box(to + half * box_bytes / 2, maps + half, byte, row, expert, barrier, policy);
      }
    }
    row += byte == end_byte ? phase.strip_rows : 0;
    byte = byte == end_byte ? first_byte : byte;
  }
}

template <int Bits>
__device__ __forceinline__ void load_weights(const RingPlan& plan, const WeightMaps& maps) {
  const uint64_t policy = plan.experiment & 1 ? evict_normal_policy() : evict_first_policy();
  for (RingQueue queue;; queue.pass()) {
    queue.wait_until_described();
    const Stage stage = queue.stage();
    if (stage.band.kind == kEndStage) return;
    const RingPhase& phase = plan.phases[stage.band.kind];
    RingQueue::wait_for_room(stage.order);
    if (elect_one()) {
      if (phase.gated) {
        copy_weights<Bits, 2>(phase, stage, maps.maps, queue.full_barrier(), policy);
      } else {
        copy_weights<Bits, 1>(phase, stage, maps.maps + 1 + stage.band.kind, queue.full_barrier(), policy);
      }
    }
    if (queue.index() == 0) TRACE(2);
  }
}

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

template <class Codec>
__device__ __forceinline__ void load_notes(const RingPlan& plan) {
  for (RingQueue queue;; queue.pass()) {
    queue.wait_until_described();
    const Stage stage = queue.stage();
    if (stage.band.kind == kEndStage) return;
    const RingPhase& phase = plan.phases[stage.band.kind];
    RingQueue::wait_for_room(stage.order);
    if (phase.note_table_bytes != 0) {
      const int strips = lane_index() < phase.box_rows() ? stage.band.strips : 0;
      if (strips == 1) NoteCopier<Codec, 1>(phase, stage).copy();
      if (strips == 2) NoteCopier<Codec, 2>(phase, stage).copy();
      if (strips > 2) NoteCopier<Codec, kTeams>(phase, stage).copy();
      hold_for_copies(queue.full_barrier());
      __syncwarp();
    }
    if (elect_one()) arrive(queue.full_barrier());
    if (queue.index() == 0) TRACE(2);
  }
}

// A pair's inputs: its token's x, or its neurons.
__device__ __forceinline__ const uint16_t* inputs_of(const ExpertsStep& step, const RingPlan& plan, StageKind kind,
                                                     int pair) {
  return kind == kGateUpStage ? step.x.row<uint16_t>(uint32_t(plan.top_k.divide(pair)))
                              : step.neurons.row<uint16_t>(uint32_t(pair));
}

__device__ __forceinline__ void wait_for_neurons(RingLaunch launch) {
  if (launch == RingLaunch::kWhole) {
    sync_threads(kNeuronsBarrier, kNeuronsThreads);
    TRACE(3);
    meet_other_blocks();
  } else if (launch == RingLaunch::kDown) {
    wait_for_earlier_kernels();
    release_next_kernel();
  }
  fence_global_for_engine();
  TRACE(4);
}

template <int Bits>
__device__ __forceinline__ void load_inputs(const ExpertsStep& step, const RingPlan& plan, const RingTable& table) {
  RingQueue queue;
  bool has_neurons = false;
  for (;; queue.pass()) {
    queue.wait_until_described();
    const Stage stage = queue.stage();
    const StageKind kind = stage.band.kind;
    const int pairs = kind != kEndStage ? stage.band.group.size() : 0;
    const int pair = lane_index() < pairs ? table.member(stage.band.group.index(), lane_index()) : 0;
    const int column = stage.span.first_unit * unit_columns(Bits);
    const int columns = plan.phases[kind != kGateUpStage].steps * kRingStepColumns - column;
    const int bytes = 2 * min(columns, stage.span.units * unit_columns(Bits));
    const uint16_t* from = inputs_of(step, plan, kind, pair) + column;
    if (kind != kGateUpStage && !has_neurons) {
      wait_for_neurons(plan.launch);
      has_neurons = true;
    }
    if (kind == kEndStage) return;
    RingQueue::wait_for_room(stage.order);
    if (elect_one()) arrive_expecting(queue.full_barrier(), pairs * bytes);
    const uint32_t to = shared_address(stage.span.inputs + lane_index() * input_pitch(Bits, stage.span.units));
    if (lane_index() < pairs) copy_bulk(to, from, bytes, queue.full_barrier());
  }
}

}  // namespace wd::cuda
