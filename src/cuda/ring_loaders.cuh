// The warps that fill stages. Two take turns at the weights and the rows' notes, and one gathers the inputs. Everything
// that a team reads comes through the ring, since a load of its own would queue behind a ring's worth of requests.
#pragma once

#include "cuda/ring_queue.cuh"
#include "cuda/tensor_map.h"

namespace wd::cuda {

template <class Codec>
class WeightLoader {
 public:
  __device__ WeightLoader(const RingPlan& plan, const WeightMaps& maps) : plan_(plan), maps_(maps) {}

  __device__ __forceinline__ void run(uint32_t turn) {
    fence_shared_for_engine();  // the table's scratch lay in the ring
    for (;;) {
      queue_.wait_until_described();
      const Stage stage = queue_.stage();
      if (stage.band.kind == kEndStage) return;
      if (queue_.index() % 2 == turn) load(stage);
      if (queue_.index() < 2) TRACE(2);
      queue_.pass();
    }
  }

 private:
  static constexpr int kBits = Codec::Element::kBits;
  static constexpr int kUnitBoxes = unit_bytes(kBits) / kBoxBytes;

  __device__ __forceinline__ void load(const Stage& stage) const {
    const RingPhase& phase = plan_.phases[stage.band.kind != kGateUpStage];
    uint32_t bytes = 0;
    if (elect_one()) bytes = copy_weights(phase, stage);
    if (phase.note_table_bytes != 0 && stage.band.kind != kPrefetchStage) {
      if (lane_index() < phase.box_rows()) copy_notes(phase, stage);
      hold_for_copies(queue_.full_barrier());
    }
    __syncwarp();
    if (elect_one()) arrive_expecting(queue_.full_barrier(), bytes);
  }

  // In shared memory a strip is a run of boxes, each 128 bytes of all its rows. Returns the bytes that will arrive.
  __device__ __forceinline__ uint32_t copy_weights(const RingPhase& phase, const Stage& stage) const {
    const uint64_t policy = plan_.experiment & 1 ? evict_normal_policy() : evict_first_policy();
    const int first_box = stage.span.first_unit * kUnitBoxes;
    const int boxes = min(stage.span.units * kUnitBoxes, phase.boxes - first_box);
    const int matrices = phase.gated ? 2 : 1;
    const int box_bytes = phase.box_rows() * kBoxBytes;
    const int expert = stage.band.group.expert();
#pragma unroll 1
    for (int strip = 0; strip < stage.band.strips; ++strip) {
      const int row = stage.band.row + strip * phase.strip_rows;
#pragma unroll 1
      for (int half = 0; half < matrices; ++half) {
        const CUtensorMap* map = &maps_.maps[stage.band.kind == kGateUpStage ? half : 2];
        const uint32_t to = shared_address(stage.span.weights + strip * stage.span.units * kUnitBoxes * box_bytes +
                                           half * box_bytes / 2);
        if (stage.band.kind == kPrefetchStage) {
#pragma unroll 1
          for (int box = 0; box < boxes; ++box) prefetch_box(map, (first_box + box) * kBoxBytes, row, expert);
          continue;
        }
#pragma unroll 1
        for (int box = 0; box < boxes; ++box)
          copy_box(to + box * box_bytes, map, (first_box + box) * kBoxBytes, row, expert, queue_.full_barrier(),
                   policy);
      }
    }
    return stage.band.kind == kPrefetchStage ? 0 : stage.band.strips * matrices * boxes * phase.strip_rows * kBoxBytes;
  }

  // Copies the aligned vectors that hold [from, from + bytes), and returns where `from` lands.
  static __device__ __forceinline__ uint32_t copy_run(uint32_t to, const uint8_t* from, int bytes) {
    const int lead = reinterpret_cast<uintptr_t>(from) % 16;
#pragma unroll 1
    for (int done = 0; done < lead + bytes; done += 16)
      copy_bytes_async(shared_address(to + done), from - lead + done, min(16, lead + bytes - done));
    return to + lead;
  }

  // A lane serves one row of each strip. For scales and zero points, the table says where block 0 would lie.
  __device__ __forceinline__ void copy_notes(const RingPhase& phase, const Stage& stage) const {
    const StageSpan& span = stage.span;
    const StageLayout layout = phase.lay_out(kBits, stage.band.strips, span.units, stage.band.group.size(), span.last);
    const int half = 2 * lane_index() >= phase.box_rows();
    const Matrix& matrix = phase.halves[half];
    const int expert = stage.band.group.expert();
    const int first_block = matrix.block_column(span.first_unit * unit_columns(kBits));
    const int end = min((span.first_unit + span.units) * unit_columns(kBits), matrix.columns);
    const int blocks = matrix.block_column(end - 1) + 1 - first_block;
    const int first_row = stage.band.row + lane_index() - (phase.gated ? half * phase.strip_rows : 0);
#pragma unroll 1
    for (int strip = 0; strip < stage.band.strips; ++strip) {
      const int row = min(first_row + strip * phase.strip_rows, matrix.rows - 1);
      const uint32_t to = span.weights + layout.notes + (strip * phase.box_rows() + lane_index()) * layout.notes_pitch;
      const auto entry = [&](RowNote note) -> uint32_t& {
        return shared_at<uint32_t>(span.note_tables + strip * phase.note_table_bytes + note_entry(note, lane_index()));
      };
      const auto copy_blocks = [&](uint32_t place, const uint8_t* from, int size) {
        return copy_run(place, from + first_block * size, blocks * size) - first_block * size;
      };
      const auto copy_extra = [&](RowNote note, const Plane& plane, int index, int size) {
        const uint32_t place = to + layout.extras + 16 * (note - kBiasNote);
        entry(note) = plane.data == nullptr ? 0 : copy_run(place, plane.at(expert, index), size);
      };
      if constexpr (Codec::kScaled)
        entry(kScalesNote) = copy_blocks(to, matrix.scale_row(expert, row), phase.scale_bytes);
      if constexpr (Codec::kZeroPoints) {
        entry(kZeroPointsNote) = copy_blocks(to + layout.zero_points, matrix.zero_points.at(expert, row / 8), 4);
      }
      if (!span.last || !phase.has_extras) continue;
      copy_extra(kBiasNote, matrix.bias, row, dtype_bytes(matrix.bias_dtype));
      copy_extra(kGlobalScaleNote, matrix.global_scales, 0, sizeof(float));
      if constexpr (Codec::kExceptions)
        copy_extra(kExceptionsNote, matrix.exceptions.records, row, sizeof(ExceptionRecord));
    }
  }

  const RingPlan& plan_;
  const WeightMaps& maps_;
  RingQueue queue_;
};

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
  fence_shared_for_engine();
  for (;; queue.pass()) {
    queue.wait_until_described();
    const Stage stage = queue.stage();
    const StageKind kind = stage.band.kind;
    const int pairs = kind < kPrefetchStage ? stage.band.group.size() : 0;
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
    if (elect_one()) arrive_expecting(queue.full_barrier(), pairs * bytes);
    const uint32_t to = shared_address(stage.span.inputs + lane_index() * input_pitch(Bits, stage.span.units));
    if (lane_index() < pairs) copy_bulk(to, from, bytes, queue.full_barrier());
  }
}

}  // namespace wd::cuda
