// What a block's producer and consumer warps share: a ring of boxes of weights, a ring of stages of inputs, and a queue
// of the tasks that they belong to.
#pragma once

#include <cuda.h>

#include <type_traits>

#include "cuda/experts/grouped/plan.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/portable.cuh"

namespace wd::cuda {

constexpr int kProducerThreads = kGroupedProducerWarps * kWarpSize;

#ifdef __CUDA_ARCH__
constexpr int kCodeVersion = __CUDA_ARCH__ / 10;
#else
constexpr int kCodeVersion = 90;
#endif

// A codec's kernel for small groups.
template <class Codec>
struct Narrow : Codec {};
template <class Codec>
constexpr bool kIsNarrow = false;
template <class Codec>
constexpr bool kIsNarrow<Narrow<Codec>> = true;

template <class Codec>
WD_HOST_DEVICE constexpr GroupedLoop loop_of() {
  return GroupedLoop::of(Codec::Element::kBits, Codec::kSpan, Codec::kScaleDtype, kCodeVersion)
      .narrowed(kIsNarrow<Codec>);
}

// What a launch needs of the ones before it: their end before it starts, or before it stores; or nothing.
enum class Needs : uint8_t { kEverything, kRoomForOutputs, kNothing };

// A projection of every group.
struct GroupedWork {
  CUtensorMap maps[2];  // of the halves, if the phase goes by TMA
  GroupedPhase phase;
  Rows inputs;            // under 4 GiB
  int input_columns;      // that may be read
  FastDivisor row_pairs;  // that share a row of inputs
  Rows outputs;
  Activation activation;
  bool weighs_inputs;
};

// One launch: gate/up, some of down's tiles, or both in that order.
struct GroupedLaunch {
  GroupedWork work[2];
  GroupedLayout layout;
  bool has_gate_up;
  bool has_down;
  Needs needs;
  int guessed_boxes;
  uint8_t* groups;
  int record_bytes;
  GroupedCounts* counts;
  uint32_t* claimed_tasks;
  uint32_t* stripe_counts;
  int stripe_tasks;

  // From L2, since a launch that does not wait may find an earlier call's count in L1.
  __device__ int count_groups() const { return __ldcg(&counts->groups); }
  __device__ GroupHeader* record(int group) const {
    return reinterpret_cast<GroupHeader*>(groups + int64_t{group} * record_bytes);
  }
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

// One warp's place in a ring of buffers, each with a barrier for being full and one for being free.
class BufferRing {
 public:
  static __device__ BufferRing of_tasks(const GroupedLayout& layout) { return {layout, 0, kQueuedTasks}; }
  static __device__ BufferRing of_boxes(const GroupedLayout& layout) { return {layout, 1, layout.box_buffers}; }
  static __device__ BufferRing of_inputs(const GroupedLayout& layout) { return {layout, 2, layout.input_buffers}; }

  // A filling thread arrives twice: for its copies, and for its stores.
  __device__ void init(int filling_threads, int consumer_threads) const {
#pragma unroll 1
    for (int buffer = 0; buffer < buffers_; ++buffer) {
      init_barrier(barriers_ + 16 * buffer, 2 * filling_threads);
      init_barrier(barriers_ + 16 * buffer + 8, consumer_threads);
    }
  }

  __device__ int buffer() const { return buffer_; }
  __device__ uint32_t full_barrier() const { return barriers_ + 16 * buffer_; }
  __device__ void wait_until_full() const { wait_for_phase(full_barrier(), parity_); }
  __device__ void wait_until_previous_is_free() const {
    wait_for_phase(barriers_ + 16 * (buffer_ == 0 ? buffers_ : buffer_) - 8, parity_ ^ (buffer_ == 0));
  }
  __device__ void wait_until_free() const { wait_for_phase(full_barrier() + 8, parity_ ^ 1); }
  __device__ void pass_as_full() { arrive_after_copies(full_barrier()), arrive(full_barrier()), pass(); }
  __device__ void pass_as_free() { arrive(full_barrier() + 8), pass(); }
  __device__ void pass() {
    if (++buffer_ == buffers_) buffer_ = 0, parity_ ^= 1;
  }

 private:
  __device__ BufferRing(const GroupedLayout& layout, int index, int buffers)
      : barriers_(smem_address(layout.tasks_offset + GroupedLayout::kBarriersOffset + 16 * kMostBuffers * index)),
        buffers_(buffers) {}

  uint32_t barriers_;
  int buffers_;
  int buffer_ = 0;
  uint32_t parity_ = 0;
};

// A run of one group's tiles, in the queue: the first tile, the group's number, whether it is down's, its stripe, and
// then a copy of the group's record.
class Task {
 public:
  __device__ Task(const GroupedLayout& layout, const BufferRing& ring)
      : offset_(layout.tasks_offset + ring.buffer() * GroupedLayout::kTaskBytes) {}

  __device__ int& first_tile() const { return smem<int>(offset_); }
  __device__ int& group_index() const { return smem<int>(offset_ + 4); }
  __device__ int& work_index() const { return smem<int>(offset_ + 8); }
  __device__ int& stripe() const { return smem<int>(offset_ + 12); }
  __device__ uint32_t record() const { return offset_ + 16; }
  __device__ const GroupHeader& group() const { return smem<GroupHeader>(record()); }
  __device__ const GroupMember* members() const { return &smem<GroupMember>(record() + sizeof(GroupHeader)); }

  // The shuffles tell the compiler that branches on these are uniform.
  __device__ int pairs() const { return __shfl_sync(kAllLanes, group().size, 0); }
  __device__ int is_down() const { return __shfl_sync(kAllLanes, work_index(), 0); }
  template <class Visitor>
  __device__ __forceinline__ void for_each_tile(const GroupedPhase& phase, const Visitor& visit) const {
    int tile = __shfl_sync(kAllLanes, first_tile(), 0);
    const int end = min(tile + phase.task_tiles, phase.end_tile);
#pragma unroll 1
    do {
      visit(tile);
    } while (++tile < end);
  }

 private:
  uint32_t offset_;
};

}  // namespace wd::cuda
