// What a block's producer and consumer warps share: a ring of stages, and a queue of the tasks that they belong to.
#pragma once

#include <type_traits>

#include "cuda/experts/grouped/plan.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/portable.cuh"

namespace wd::cuda {

constexpr int kProducerThreads = kGroupedProducerWarps * kWarpSize;
constexpr int kConsumerThreads = kGroupedConsumerWarps * kWarpSize;

// One launch: a projection of every group.
struct GroupedLaunch {
  GroupedPhase phase;
  const uint8_t* groups;
  uint32_t* claimed_tasks;
  int record_bytes;
  int most_groups;
  int stages;
  int stage_bytes;
  Rows inputs;
  int input_columns;      // that may be read
  FastDivisor row_pairs;  // that share a row of inputs
  Rows outputs;
  Activation activation;
  bool weighs;  // whether the routing weights belong to this projection
};

extern __shared__ __align__(1024) uint8_t grouped_memory[];

// Shared memory is named by its offsets.
template <class T>
__device__ __forceinline__ T& smem(uint32_t offset) {
  return *reinterpret_cast<T*>(grouped_memory + offset);
}
__device__ __forceinline__ uint32_t smem_address(uint32_t offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(grouped_memory)) + offset;
}

// Calls visit() with the index as a constant, from First to Last.
template <int First, int Last, class Visitor>
__device__ __forceinline__ void with_index(int index, const Visitor& visit) {
  constexpr int kMiddle = (First + Last) / 2;
  if constexpr (First == Last) {
    visit(std::integral_constant<int, First>{});
  } else if (index <= kMiddle) {
    with_index<First, kMiddle>(index, visit);
  } else {
    with_index<kMiddle + 1, Last>(index, visit);
  }
}

struct ConsumerThread {
  uint32_t index = fresh_thread_index() - kProducerThreads;

  __device__ uint32_t warp() const { return index / kWarpSize; }
  __device__ uint32_t lane() const { return index % kWarpSize; }
};

// One warp's place in a ring of buffers, each with a barrier for being full and one for being free.
class BufferRing {
 public:
  __device__ BufferRing(uint32_t barriers, int buffers) : barriers_(barriers), buffers_(buffers) {}

  // A filling thread arrives twice: for its copies, and for its stores.
  __device__ void init(int filling_threads) const {
    for (int buffer = 0; buffer < buffers_; ++buffer) {
      init_barrier(smem_address(barriers_ + 16 * buffer), 2 * filling_threads);
      init_barrier(smem_address(barriers_ + 16 * buffer + 8), kConsumerThreads);
    }
  }

  __device__ int buffer() const { return buffer_; }
  __device__ void wait_until_full() const { wait_for_phase(full(), parity_); }
  __device__ void wait_until_free() const { wait_for_phase(full() + 8, parity_ ^ 1); }
  __device__ void mark_full() const { arrive_after_copies(full()), arrive(full()); }
  __device__ void mark_free() const { arrive(full() + 8); }
  __device__ void advance() {
    if (++buffer_ == buffers_) buffer_ = 0, parity_ ^= 1;
  }

 private:
  __device__ uint32_t full() const { return smem_address(barriers_ + 16 * buffer_); }

  uint32_t barriers_;
  int buffers_;
  int buffer_ = 0;
  uint32_t parity_ = 0;
};

__device__ __forceinline__ uint32_t tasks_offset(const GroupedLaunch& launch) {
  return launch.stages * launch.stage_bytes;
}
__device__ __forceinline__ BufferRing task_ring(const GroupedLaunch& launch) {
  return {tasks_offset(launch) + kQueuedTasks * GroupedPlan::kTaskBytes, kQueuedTasks};
}
__device__ __forceinline__ BufferRing stage_ring(const GroupedLaunch& launch) {
  return {tasks_offset(launch) + kQueuedTasks * (GroupedPlan::kTaskBytes + 16), launch.stages};
}

// A run of one group's tiles, in the queue: the first tile, and then a copy of the group's record.
struct Task {
  uint32_t offset;

  __device__ Task(const GroupedLaunch& launch, const BufferRing& ring)
      : offset(tasks_offset(launch) + ring.buffer() * GroupedPlan::kTaskBytes) {}

  __device__ int& first_tile() const { return smem<int>(offset); }
  __device__ uint32_t record() const { return offset + 16; }
  __device__ const GroupHeader& group() const { return smem<GroupHeader>(record()); }
  __device__ const GroupMember& member(int index) const {
    return smem<GroupMember>(record() + group_record_bytes(index));
  }
};

}  // namespace wd::cuda
