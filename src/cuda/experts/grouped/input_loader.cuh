// Two warps gather the inputs of a group's pairs with cp.async. Eight threads copy 128 bytes of a row, and each has a
// row in every eight.
#pragma once

#include "cuda/experts/grouped/handover.cuh"

namespace wd::cuda {

constexpr int kInputThreads = 2 * kWarpSize;

template <class Codec>
__device__ __forceinline__ void load_inputs(const GroupedLaunch& launch) {
  constexpr int kRows = loop_of<Codec>().most_pairs() / 8;
  constexpr bool kMayStripe = loop_of<Codec>().has_room_for_sums();
  const GroupedLayout& layout = launch.layout;
  BufferRing stages = BufferRing::of_inputs(layout);
  Handover handover(launch);
  for (BufferRing tasks = BufferRing::of_tasks(layout);; tasks.pass()) {
    tasks.wait_until_full();
    const Task task(layout, tasks);
    const int pairs = task.pairs();
    if (pairs == 0) {
      if (kMayStripe) handover.enter_stripe(-1, tasks);
      return handover.announce(tasks);
    }
    const int down = task.is_down();
    const int group = task.group_index();
    const int stripe = task.stripe();
    const GroupedWork& work = launch.work[down];
    const GroupedPhase& phase = work.phase;
    if (down) handover.await(group, tasks);
    const int width = round_up(pairs, kGroupWidthStep);
    const int stage_columns = loop_of<Codec>().input_stage_columns(width);
    const int turn = loop_of<Codec>().turn_columns(width);
    const int columns = (phase.columns + turn - 1) & -turn;
    const uint32_t thread = fresh_thread_index() % kInputThreads;
    // Rows beyond the group repeat its last.
    uint32_t offsets[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      offsets[i] = work.row_pairs.divide(task.members()[min(8 * i + thread / 8, pairs - 1U)].pair) *
                   uint32_t(work.inputs.stride);

    task.for_each_tile(phase, [&](int /*tile*/) {
#pragma unroll 1
      for (int column = 0; column < columns; column += stage_columns) {
        const int end = min(column + stage_columns, columns);
        uint32_t to = smem_address(layout.inputs_offset + stages.buffer() * loop_of<Codec>().input_stage_bytes()) +
                      thread / 8 * kSwizzleBytes + (thread % 8 ^ thread / 8) * 16;
        stages.wait_until_free();
        with_index<1, kRows / 2>(width / kGroupWidthStep, [&](auto steps) {
#pragma unroll 1
          for (int first = column; first < end; first += kSwizzleColumns, to += width * kSwizzleBytes) {
            const int at = first + thread % 8 * 8;
            const uint8_t* from = work.inputs.data + 2 * at;
#pragma unroll
            for (int i = 0; i < 2 * steps.value; ++i)
              copy_16_async(to + 8 * i * kSwizzleBytes, from + offsets[i], at < work.input_columns);
          }
        });
        stages.pass_as_full();
      }
    });
    handover.announce(tasks);
    if (!down) handover.owe(group);
    if (kMayStripe && down) handover.enter_stripe(stripe, tasks);
  }
}

}  // namespace wd::cuda
