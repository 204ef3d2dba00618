// Two warps each bring half of every box of weights, with its metadata, and the first also claims the block's tasks. A
// load of the consumers' own would queue behind a ring's worth of these.
#pragma once

#include "cuda/experts/grouped/metadata.cuh"
#include "cuda/ptx/tma.cuh"

namespace wd::cuda {

template <class Codec>
class WeightLoader {
 public:
  __device__ WeightLoader(const GroupedLaunch& launch, int half) : launch_(launch), half_(half) {}

  // Nearly every expert has pairs, so the first tasks' weights are known before the groups are.
  __device__ __forceinline__ void guess() const {
    if constexpr (has_tma(kCodeVersion)) {
      const GroupedWork& work = launch_.work[0];
      const int expert = work.phase.group_tasks.divide(blockIdx.x);
      const int row = work.phase.first_row(work.phase.group_tasks.remainder(blockIdx.x) * work.phase.task_tiles, half_);
#pragma unroll 1
      for (int box = 0; box < launch_.guessed_boxes; ++box) {
        if (elect_one())
          prefetch_box(&work.maps[half_], box * kSwizzleBytes - work.phase.lead / 8 * kBits, row, expert);
      }
    }
  }

  // Every task is claimed, so one that another waits for is always with a running block. Claims are made a task ahead,
  // which hides the trip to L2.
  __device__ __forceinline__ void run() {
    BufferRing tasks = BufferRing::of_tasks(launch_.layout);
    BufferRing next_tasks = tasks;
    uint32_t claimed = 0;
    const auto claim = [&] {
      if (threadIdx.x == 0)
        asm volatile("atom.inc.relaxed.gpu.global.u32 %0, [%1], 0x7fffffff;"
                     : "=r"(claimed)
                     : "l"(launch_.claimed_tasks));
    };
    claim();
    const int groups = __shfl_sync(kAllLanes, launch_.count_groups(), 0);
#pragma unroll 1
    for (bool first = true;; first = false) {
      if (half_ == 0) publish(next_tasks, __shfl_sync(kAllLanes, claimed, 0), groups);
      claim();
      if (first) continue;
      tasks.wait_until_full();
      const Task task(launch_.layout, tasks);
      if (task.pairs() == 0) break;
      const GroupedWork& work = launch_.work[task.is_down()];
      const int expert = __shfl_sync(kAllLanes, task.group().expert, 0);
      // Weights are read once, unless the expert has several groups or two boxes share a line.
      const bool once = __shfl_sync(kAllLanes, task.group().expert_groups, 0) == 1 && !work.phase.straddles;
      task.for_each_tile(work.phase, [&](int tile) {
        const int row = work.phase.first_row(tile, half_);
        has_tma(kCodeVersion) && work.phase.plain ? load_tile<true>(work, expert, row, once)
                                                  : load_tile<false>(work, expert, row, once);
      });
      tasks.pass();
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static constexpr int kBits = Codec::Element::kBits;
  static constexpr int kBoxBytes = loop_of<Codec>().box_bytes();
  static constexpr int kHalfBytes = kBoxBytes / 2;

  __device__ __forceinline__ void publish(BufferRing& ring, int index, int groups) const {
    const Task task(launch_.layout, ring);
    const int gate_up_tasks = launch_.has_gate_up ? groups * launch_.work[0].phase.group_tasks.divisor : 0;
    const bool down = launch_.has_down && index >= gate_up_tasks;
    if (down) index -= gate_up_tasks;
    const GroupedPhase& phase = launch_.work[down].phase;
    int group = min(phase.group_tasks.divide(index), groups);
    int place = phase.group_tasks.remainder(index);
    uint32_t stripe = 0;
    if (loop_of<Codec>().has_room_for_sums() && down && launch_.stripe_tasks != 0 && group < groups) {
      stripe = uint32_t(index) / uint32_t(groups * launch_.stripe_tasks);
      const uint32_t first = stripe * launch_.stripe_tasks;
      const uint32_t tasks = min(launch_.stripe_tasks, phase.group_tasks.divisor - int(first));
      const uint32_t rest = index - first * groups;
      group = rest / tasks;
      place = first + rest % tasks;
    }
    const auto* record = reinterpret_cast<const uint8_t*>(launch_.record(group));
    ring.wait_until_free();
#pragma unroll 1
    for (int byte = 16 * threadIdx.x; byte < launch_.record_bytes; byte += 16 * kWarpSize)
      copy_16_async(smem_address(task.record() + byte), record + byte, true);
    if (threadIdx.x == 0) {
      task.first_tile() = phase.first_tile + place * phase.task_tiles;
      task.stripe() = stripe;
      task.group_index() = group;
      task.work_index() = down;
    }
    __syncwarp();
    ring.pass_as_full();
  }

  // Plain: by TMA, and with metadata in whole words.
  template <bool Plain>
  __device__ __forceinline__ void load_tile(const GroupedWork& work, int expert, int row, bool once) {
    const GroupedPhase& phase = work.phase;
    const TileMetadata<Codec, !Plain> metadata(phase, half_, expert, row);
    const uint64_t policy = once ? evict_first_policy() : evict_normal_policy();
    int byte = -phase.lead / 8 * kBits;
#pragma unroll 1
    for (int box = 0; box < phase.boxes; ++box, byte += kSwizzleBytes) {
      const uint32_t to = smem_address(boxes_.buffer() * kBoxBytes + half_ * kHalfBytes);
      boxes_.wait_until_free();
      if (!Plain && !phase.by_tma) {
        copy_weights(phase, to, expert, row, byte, policy);
      } else if constexpr (has_tma(kCodeVersion)) {
        if (elect_one()) {
          expect_bytes(boxes_.full_barrier(), kHalfBytes);
          tma_load_box(to, &work.maps[half_], byte, row, expert, boxes_.full_barrier(), policy);
        }
      }
      metadata.copy(box, launch_.layout.metadata_offset + boxes_.buffer() * launch_.layout.metadata_bytes);
      __syncwarp();
      boxes_.pass_as_full();
    }
  }

  // As TMA would: swizzled, with zeros for what lies outside the matrix.
  __device__ __forceinline__ void copy_weights(const GroupedPhase& phase, uint32_t to, int expert, int first_row,
                                               int first_byte, uint64_t policy) const {
    const Matrix& matrix = phase.halves[half_];
    const auto copy_all = [&](uint32_t size, const auto& copy) {
      const uint32_t lane_byte = fresh_lane_index() * size;
      const int byte = first_byte + int(lane_byte % kSwizzleBytes);
      const bool in_row = uint32_t(byte) < uint32_t(matrix.columns / 8 * kBits);
      const uint8_t* from = matrix.weights.at(expert, 0) + byte;
#pragma unroll 4
      for (uint32_t row = lane_byte / kSwizzleBytes; row < kHalfBytes / kSwizzleBytes;
           row += size * kWarpSize / kSwizzleBytes) {
        copy(to + row * kSwizzleBytes + (lane_byte % kSwizzleBytes ^ row % 8 * 16),
             offset_by(from, first_row + row, static_cast<int>(matrix.weights.row_stride)),
             in_row && first_row + row < uint32_t(matrix.rows));
      }
    };
    if (phase.wide) {
      copy_all(16,
               [&](uint32_t place, const void* from, bool inside) { copy_line_async(place, from, inside, policy); });
    } else {
      copy_all(4, [](uint32_t place, const void* from, bool inside) { copy_4_async(place, from, inside); });
    }
  }

  const GroupedLaunch& launch_;
  const int half_;
  BufferRing boxes_ = BufferRing::of_boxes(launch_.layout);
};

}  // namespace wd::cuda
