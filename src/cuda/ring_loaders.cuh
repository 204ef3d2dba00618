// The three warps that fill stages, with the weights, the rows' notes and the inputs. Everything that a team reads
// comes through the ring, since a load of its own would queue behind a ring's worth of requests.
//
// A lone warp runs an instruction in about five cycles, so each does what it can before the stage's bytes are free.
#pragma once

#include "cuda/ring_meeting.cuh"
#include "cuda/ring_notes.cuh"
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
  const uint64_t keep = evict_normal_policy();
  const uint64_t stream = evict_first_policy();
  for (RingQueue queue;; queue.pass()) {
    queue.wait_until_described();
    const Stage stage = queue.stage();
    if (stage.band.kind == kEndStage) return;
    const RingPhase& phase = plan.phases[stage.band.kind];
    const uint64_t policy = phase.shares_sectors && !stage.span.last ? keep : stream;
    RingQueue::wait_for_room(stage.order);
    if (stage.order.landed > stage.order.passed) RingQueue(stage.order.landed - 1).wait_until_landed();
    if (elect_one()) {
      if (phase.gated) {
        copy_weights<Bits, 2>(phase, stage, maps.maps, queue.landed_barrier(), policy);
      } else {
        copy_weights<Bits, 1>(phase, stage, maps.maps + 1 + stage.band.kind, queue.landed_barrier(), policy);
      }
    }
  }
}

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
    }
    __syncwarp();
    arrive_after_copies(queue.landed_barrier());
    if (elect_one()) arrive(queue.landed_barrier());
  }
}

// A pair's inputs: its token's x, or its neurons.
__device__ __forceinline__ const uint16_t* inputs_of(const ExpertsStep& step, const RingPlan& plan, StageKind kind,
                                                     int pair) {
  return kind == kGateUpStage ? step.x.row<uint16_t>(uint32_t(plan.top_k.divide(pair)))
                              : step.neurons.row<uint16_t>(uint32_t(pair));
}

__device__ __forceinline__ void wait_for_neurons(RingLaunch launch, int leg) {
  if (launch == RingLaunch::kWhole) {
    if (leg != kEndLeg) GridMeeting::wait_for_neurons(leg - kRounds);
  } else if (launch == RingLaunch::kDown) {
    wait_for_earlier_kernels();
    release_next_kernel();
  }
  fence_global_for_engine();
}

template <int Bits>
__device__ __forceinline__ void load_inputs(const ExpertsStep& step, const RingPlan& plan, const RingTable& table) {
  RingQueue queue;
  int last_ready_leg = kRounds - 1;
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
    if (stage.band.leg > last_ready_leg) {
      last_ready_leg = stage.band.leg;
      wait_for_neurons(plan.launch, last_ready_leg);
    }
    if (kind == kEndStage) return;
    RingQueue::wait_for_room(stage.order);
    if (elect_one()) arrive_expecting(queue.gathered_barrier(), pairs * bytes);
    const uint32_t to = shared_address(stage.span.inputs + lane_index() * input_pitch(Bits, stage.span.units));
    if (lane_index() < pairs) copy_bulk(to, from, bytes, queue.gathered_barrier());
  }
}

}  // namespace wd::cuda
