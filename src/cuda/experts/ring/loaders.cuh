// The three warps that fill stages, with the weights, the rows' metadata and the inputs. Everything that a warpgroup
// reads comes through the ring, since a load of its own would queue behind a ring's worth of requests.
//
// A lone warp runs an instruction in about five cycles, so each does what it can before the stage's bytes are free.
#pragma once

#include "cuda/experts/ring/grid_barrier.cuh"
#include "cuda/experts/ring/inputs.cuh"
#include "cuda/experts/ring/metadata.cuh"
#include "cuda/experts/ring/weight_maps.h"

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
          tma_load_box(to + half * box_bytes / 2, maps + half, byte, row, expert, barrier, policy);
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
__device__ __forceinline__ void load_metadata(const RingPlan& plan) {
  RingQueue queue;
#pragma unroll 1
  for (int kind = kGateUpStage; kind != kEndStage; ++kind) {
    const RingPhase& phase = plan.phases[kind];
    const MetadataCopier<Codec> copier(phase);
    const bool has_row = phase.field_table_bytes != 0 && lane_index() < phase.box_rows();
    for (;; queue.pass()) {
      queue.wait_until_described();
      const Stage stage = queue.stage();
      if (stage.band.kind != kind) break;
      RingQueue::wait_for_room(stage.order);
      if (has_row) copier.copy(stage);
      __syncwarp();
      arrive_after_copies(queue.gathered_barrier());
      if (elect_one()) arrive(queue.gathered_barrier());
    }
  }
}

__device__ __forceinline__ void wait_for_neurons(const RingPlan& plan, int leg) {
  if (plan.launch == RingLaunch::kWhole) {
    if (leg != kEndLeg) GridBarrier(plan).wait(leg - kRounds);
  } else if (plan.launch == RingLaunch::kDown) {
    wait_for_earlier_kernels();
    release_next_kernel();
  }
  fence_async_proxy_global();
}

constexpr int kMostBulkPairs = 8;

// A bulk copy takes this warp as long to start as ten other instructions. So many short rows go by vectors, with eight
// lanes for each.
__device__ __forceinline__ void gather_by_vectors(uint32_t to, int pitch, const uint16_t* const (&rows)[2], int offset,
                                                  int pairs, int bytes) {
  constexpr int kRunBytes = 512;
  const int lane_byte = lane_index() % 8 * 16;
  to += lane_index() / 8 * pitch + lane_byte;
#pragma unroll 1
  for (int first = 0; first < pairs; first += 4, to += 4 * pitch) {
    const int member = first + lane_index() / 8;
    const auto row = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(first < kWarpSize ? rows[0] : rows[1]), member);
    const uint8_t* from = reinterpret_cast<const uint8_t*>(row) + uint32_t(offset + lane_byte);
    const int end = member < pairs ? bytes - lane_byte : 0;
#pragma unroll 1
    for (int run = 0; run < bytes; run += 2 * kRunBytes) {
#pragma unroll
      for (int at = 0; at < 2 * kRunBytes; at += 128) copy_vector_async(to + run + at, from + run + at, at < end - run);
    }
  }
}

template <int Bits>
__device__ __forceinline__ void load_inputs(const ExpertsStep& step, const RingPlan& plan, const RingTable& table) {
  RingQueue queue;
  int last_ready_leg = kRounds - 1;
  if (plan.launch == RingLaunch::kWhole) GridBarrier(plan).wait_until_prepared();
  if (Bits == 4) fence_async_proxy_global();
  const uint16_t* rows[2]{};  // lane l has those of members l and 32 + l
  int row_bytes = 0;
  for (;; queue.pass()) {
    queue.wait_until_described();
    const Stage stage = queue.stage();
    const StageKind kind = stage.band.kind;
    const int pairs = kind != kEndStage ? stage.band.group.size() : 0;
    if (stage.span.first_unit == 0) {
      const auto row_of = [&](int member) {
        const int pair = member < pairs ? table.member(stage.band.group, member) : 0;
        return inputs_of<Bits>(step, plan, kind == kGateUpStage, pair);
      };
      rows[0] = row_of(lane_index());
      if (pairs > kWarpSize) rows[1] = row_of(kWarpSize + lane_index());
      row_bytes = 2 * (kind == kGateUpStage ? step.experts.hidden : step.experts.intermediate);
    }
    const int offset = stage.span.first_unit * 2 * unit_columns(Bits);
    const int bytes = min(row_bytes - offset, stage.span.units * 2 * unit_columns(Bits));
    if (stage.band.leg > last_ready_leg) {
      last_ready_leg = stage.band.leg;
      wait_for_neurons(plan, last_ready_leg);
    }
    if (kind == kEndStage) return;
    RingQueue::wait_for_room(stage.order);
    const uint32_t to = shared_address(stage.span.inputs);
    const int pitch = input_pitch(Bits, stage.span.units);
    if (pairs > kMostBulkPairs) {
      gather_by_vectors(to, pitch, rows, offset, pairs, bytes);
      arrive_after_copies(queue.gathered_barrier());
      if (elect_one()) arrive(queue.gathered_barrier());
    } else {
      arrive_after_copies(queue.gathered_barrier());
      if (elect_one()) arrive_expecting(queue.gathered_barrier(), pairs * bytes);
      if (lane_index() < pairs)
        tma_load_bytes(to + lane_index() * pitch, rows[0] + offset / 2, bytes, queue.gathered_barrier());
    }
  }
}

}  // namespace wd::cuda
