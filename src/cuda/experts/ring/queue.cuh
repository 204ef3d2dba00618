// The queue of stages that a block's warps share. The scheduler describes a stage, the loaders fill it, and it is free
// again once every other warp has passed it. Every warp visits every stage, in order.
#pragma once

#include "cuda/experts/expert_table.cuh"
#include "cuda/experts/ring/plan.h"
#include "cuda/ptx/tma.cuh"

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

__device__ __forceinline__ float& pair_weight(const RingPlan& plan, int pair) {
  return shared_at<float>(kTableOffset + plan.shared.pair_weights + 4 * pair);
}

// The first two are the indices of their phases.
enum StageKind : uint8_t { kGateUpStage, kDownStage, kEndStage };

// A block goes through its share in legs: each round of gate/up, then each round of down. A round's neurons thus have a
// leg's time to reach the other blocks, and seldom keep them waiting.
constexpr int kEndLeg = kEndStage * kRounds;

// Who multiplies a strip. Two warpgroups divide its pairs.
enum StripOwner : uint8_t { kOneWarpgroup, kTwoWarpgroups, kLoneWarp };

// A stage is described in three vectors, since a warpgroup reads the first once for a band and never needs the third.
struct alignas(16) Band {
  Group group;
  int row;
  StageKind kind;
  uint8_t strips;
  uint8_t warps;
  StripOwner owner;
  uint8_t first_warp;
  uint8_t leg;
  uint8_t ended_rounds;  // a bit for each round to announce whose last stage was the one before

  __device__ uint32_t turn_of(uint32_t warp) const { return (warp - first_warp) % kConsumerWarps; }
};

struct alignas(16) StageSpan {
  uint32_t weights;
  uint32_t field_tables;
  uint32_t inputs;
  uint16_t first_unit;
  uint8_t units;
  bool last;  // of its band
};

struct alignas(16) StageOrder {
  uint32_t passed;  // the stages that must have been passed before this one's bytes are free
  uint32_t landed;  // those that must have landed before its weights are asked for
  uint32_t metadata;
  uint16_t metadata_pitch;
  uint16_t second_field;
};

struct Stage {
  Band band;
  StageSpan span;
  StageOrder order;
};

// Where a row's field is found in its strip's table: a quad's rows lie side by side.
__device__ __forceinline__ uint32_t field_entry(RowField field, int row) {
  return field * kFieldTableBytes + row % 8 * 16 + row / 8 * 4;
}

// One warp's position in the queue, which lies at the start of shared memory.
class RingQueue {
 public:
  // One slot is always free. A warp that has seen a stage may then wait for the next to be full, and never mistake the
  // barrier's phase.
  static constexpr uint32_t kMostStages = kRingSlots - 1;

  __device__ explicit RingQueue(uint32_t index = 0) : position_(index * kSlotBytes) {}

  // A warp makes only one barrier at a time, so each of the first 16 makes a few.
  static __device__ void init(int warp) {
    static_assert(kRingSlots == kWarpSize && kRingSlots * kSlotBytes == kQuarterSumsOffset);
    if (!elect_one()) return;
#pragma unroll
    for (int slot = 0; slot < kRingSlots; slot += 16) {
      const uint32_t barriers = shared_address((slot + warp) * kSlotBytes);
      init_barrier(barriers + kDescribed, 1);
      init_barrier(barriers + kLanded, 1);
      init_barrier(barriers + kGathered, 2 * (1 + kWarpSize));  // two loaders, and each of their lanes
      init_barrier(barriers + kPassed, (kRingWarps - 1) * kWarpSize);
    }
  }

  __device__ uint32_t index() const { return position_ / kSlotBytes; }
  __device__ Band band() const { return shared_at<Stage>(slot()).band; }
  __device__ StageSpan span() const { return shared_at<Stage>(slot()).span; }
  __device__ Stage stage() const { return shared_at<Stage>(slot()); }
  __device__ uint32_t landed_barrier() const { return shared_address(slot() + kLanded); }
  __device__ uint32_t gathered_barrier() const { return shared_address(slot() + kGathered); }

  __device__ void wait_until_described() const { wait(kDescribed); }
  __device__ void wait_until_landed() const { wait(kLanded); }
  __device__ void wait_until_full() const { wait(kGathered), wait(kLanded); }
  __device__ void wait_until_passed() const { wait(kPassed); }
  static __device__ void wait_for_room(const StageOrder& order) {
    if (order.passed != 0) RingQueue(order.passed - 1).wait_until_passed();
  }

  __device__ void publish(const Stage& described) {
    if (elect_one()) {
      shared_at<Stage>(slot()) = described;
      arrive(shared_address(slot() + kDescribed));
    }
    position_ += kSlotBytes;
  }

  // Every lane arrives. That costs no more than electing one, and racecheck can follow it.
  __device__ void pass() {
    arrive(shared_address(slot() + kPassed));
    position_ += kSlotBytes;
  }

  // For a warp that has read the stage. Only the fence orders its loads before TMA's next writes to those bytes.
  __device__ void release() {
    fence_async_proxy_shared();
    pass();
  }

 private:
  static constexpr int kDescribed = sizeof(Stage);
  static constexpr int kLanded = kDescribed + 8;  // the weights
  static constexpr int kGathered = kLanded + 8;   // the inputs and the metadata
  static constexpr int kPassed = kGathered + 8;
  static constexpr int kSlotBytes = 128;

  __device__ uint32_t slot() const { return position_ % (kRingSlots * kSlotBytes); }
  __device__ void wait(int barrier) const {
    wait_for_phase(shared_address(slot() + barrier), index() / kRingSlots % 2);
  }

  uint32_t position_;
};

// One for each round. The warpgroups' warps arrive once they have stored its neurons, and the scheduler waits for them.
constexpr int kNeuronsBarrier = 1 + kRingConsumers;
constexpr int kNeuronsThreads = (kConsumerWarps + 1) * kWarpSize;
constexpr int kPairWeightsBarrier = kNeuronsBarrier + kRounds;

}  // namespace wd::cuda
