// A group's down tasks start once all of its gate/up tasks have stored their neurons, whichever blocks had those, and a
// stripe is summed once its down tasks have stored their outputs. The input warps keep the counts, since a trip to L2
// would hold the consumers up.
#pragma once

#include "cuda/experts/grouped/queue.cuh"

namespace wd::cuda {

class Handover {
 public:
  __device__ explicit Handover(const GroupedLaunch& launch) : launch_(launch) {}

  // Returns once the group's neurons can be read. They may be this very block's, so it never waits with news to tell.
  __device__ __forceinline__ void await(int group, const BufferRing& tasks) {
    if (all_finished_) return;
    const bool of_group = fresh_lane_index() != 0;
    const uint32_t* count = of_group ? &launch_.record(group)->finished_tasks : &launch_.counts->finished_tasks;
    const uint32_t all = launch_.work[0].phase.group_tasks.divisor * (of_group ? 1 : launch_.count_groups());
    uint32_t finished;
    while ((finished = __ballot_sync(kAllLanes, load_acquired(count) == all)) == 0) {
      announce(tasks);
      __nanosleep(100);
    }
    __syncwarp();
    all_finished_ = (finished & 1) != 0;
  }

  // Tells of the task before the ring's current one, if that was gate/up's.
  __device__ __forceinline__ void announce(const BufferRing& tasks) {
    if (unannounced_ < 0) return;
    tasks.wait_until_previous_is_free();
    const uint32_t lane = fresh_lane_index();
    count_released(lane != 0 ? &launch_.record(unannounced_)->finished_tasks : &launch_.counts->finished_tasks, 1,
                   lane < 2);
    unannounced_ = -1;
  }

  // One of the two warps will tell.
  __device__ void owe(int group) { unannounced_ = warp_index() % 2 == 0 ? __shfl_sync(kAllLanes, group, 0) : -1; }

  // Counts the ring's current task for its stripe. The other warp tells of a stripe once the block has left it.
  __device__ __forceinline__ void enter_stripe(int stripe, const BufferRing& tasks) {
    if (launch_.stripe_tasks == 0 || warp_index() % 2 == 0) return;
    stripe = __shfl_sync(kAllLanes, stripe, 0);
    if (stripe != stripe_ && stripe_tasks_ != 0) {
      tasks.wait_until_previous_is_free();
      count_released(launch_.stripe_counts + stripe_, stripe_tasks_, fresh_lane_index() == 0);
      stripe_tasks_ = 0;
    }
    stripe_ = stripe;
    ++stripe_tasks_;
  }

 private:
  const GroupedLaunch& launch_;
  int unannounced_ = -1;
  int stripe_ = 0;
  int stripe_tasks_ = 0;
  bool all_finished_ = false;
};

}  // namespace wd::cuda
