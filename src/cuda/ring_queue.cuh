// The queue of stages that a block's warps share. The scheduler describes a stage, the loaders fill it, and it is free
// again once every other warp has passed it. Every warp visits every stage, in order.
#pragma once

#include "cuda/bulk.cuh"
#include "cuda/expert_table.cuh"
#include "moe/ring_plan.h"

namespace wd::cuda {

using RingTable = ExpertTableOf<RingPlan>;

// A block's shared memory. The ring kernel names its contents by their offsets, which are also the swizzle's.
extern __shared__ __align__(kStageAlignment) uint8_t ring_memory[];

template <class T>
__device__ __forceinline__ T& shared_at(uint32_t offset) {
  return *reinterpret_cast<T*>(ring_memory + offset);
}
__device__ __forceinline__ uint32_t shared_address(uint32_t offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(ring_memory)) + offset;
}

// The first two are the indices of their phases.
enum StageKind : uint8_t { kGateUpStage, kDownStage, kPrefetchStage, kEndStage };

struct alignas(16) Band {
  Group group;
  int row;
  uint8_t strips;
  uint8_t first_team;
  StageKind kind;
};

struct alignas(16) StageSpan {
  uint32_t weights;
  uint32_t note_tables;
  uint32_t inputs;
  uint16_t first_unit;
  uint8_t units;
  bool last;  // of its band
};

struct Stage {
  Band band;
  StageSpan span;
};

// Where a row's note is found in its strip's table: a quad's rows lie side by side.
__device__ __forceinline__ uint32_t note_entry(RowNote note, int row) {
  return note * kNoteTableBytes + row % 8 * 16 + row / 8 * 4;
}

// One warp's position in the queue, which lies at the start of shared memory.
class RingQueue {
 public:
  // One slot is always free. A warp that has seen a stage may then wait for the next to be full, and never mistake the
  // barrier's phase.
  static constexpr uint32_t kMostStages = kRingSlots - 1;

  // Called by one warp.
  static __device__ void init() {
    static_assert(kRingSlots == kWarpSize && kRingSlots * kSlotBytes == kTeamSumsOffset);
    const uint32_t barriers = shared_address(lane_index() * kSlotBytes);
    init_barrier(barriers + kDescribed, 1);
    init_barrier(barriers + kFull, 2);
    init_barrier(barriers + kPassed, kRingWarps - 1);
    fence_shared_for_engine();
  }

  __device__ uint32_t index() const { return position_ / kSlotBytes; }
  __device__ Band band() const { return shared_at<Stage>(slot()).band; }
  __device__ StageSpan span() const { return shared_at<Stage>(slot()).span; }
  __device__ Stage stage() const { return {band(), span()}; }
  __device__ uint32_t full_barrier() const { return shared_address(slot() + kFull); }

  __device__ void wait_until_described() const { wait(kDescribed); }
  __device__ void wait_until_full() const { wait(kFull); }
  __device__ void wait_until_passed() const { wait(kPassed); }

  __device__ void publish(const Stage& described) {
    if (elect_one()) {
      shared_at<Stage>(slot()) = described;
      arrive(shared_address(slot() + kDescribed));
    }
    skip();
  }

  __device__ void pass() {
    __syncwarp();
    if (elect_one()) arrive(shared_address(slot() + kPassed));
    skip();
  }

  __device__ void skip() { position_ += kSlotBytes; }

 private:
  static constexpr int kDescribed = sizeof(Stage);
  static constexpr int kFull = kDescribed + 8;
  static constexpr int kPassed = kFull + 8;
  static constexpr int kSlotBytes = 64;

  __device__ uint32_t slot() const { return position_ % (kRingSlots * kSlotBytes); }
  __device__ void wait(int barrier) const {
    wait_for_phase(shared_address(slot() + barrier), index() / kRingSlots % 2);
  }

  uint32_t position_ = 0;
};

// The teams' warps arrive here once they have stored their last neurons, and the inputs' loader waits for them.
constexpr int kNeuronsBarrier = 1 + kTeams;
constexpr int kNeuronsThreads = (kTeams * kTeamWarps + 1) * kWarpSize;

}  // namespace wd::cuda
