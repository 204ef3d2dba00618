// The warpgroup that claims a block's tasks, and fills its stages with cp.async: weights, their metadata, and inputs
// gathered from the group's pairs. A load of the consumers' own would queue behind a ring's worth of those copies.
#pragma once

#include "cuda/experts/grouped/queue.cuh"

namespace wd::cuda {

// Eight threads copy 128 bytes of a row, and each has a row in every 16.
template <class Codec, int MostPairs>
class Producer {
 public:
  __device__ explicit Producer(const GroupedLaunch& launch) : launch_(launch) {}

  __device__ __forceinline__ void run() {
    BufferRing tasks = task_ring(launch_);
    BufferRing next_tasks = tasks;
    // A block's first two tasks are its own. Later ones are claimed a task ahead, which hides the trip to L2.
    uint32_t next = blockIdx.x + gridDim.x;
    if (threadIdx.x < kWarpSize) publish(next_tasks, blockIdx.x);
    for (;; tasks.advance()) {
      if (threadIdx.x < kWarpSize) publish(next_tasks, __shfl_sync(kAllLanes, next, 0));
      tasks.wait_until_full();
      const Task task(launch_, tasks);
      if (task.group().size == 0) break;
      if (threadIdx.x == 0) next = claim(launch_.claimed_tasks);
      load(task);
      next += 2 * gridDim.x;
    }
    wait_once();
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static constexpr int kBits = Codec::Element::kBits;
  static constexpr int kThreadPairs = MostPairs / 16;

  static __device__ __forceinline__ uint32_t claim(uint32_t* counter) {
    uint32_t before;
    asm volatile("atom.inc.relaxed.gpu.global.u32 %0, [%1], 0xffffffff;" : "=r"(before) : "l"(counter));
    return before;
  }

  __device__ __forceinline__ void wait_once() {
    if (has_waited_) return;
    wait_for_earlier_kernels();
    release_next_kernel();
    has_waited_ = true;
  }

  __device__ __forceinline__ void publish(BufferRing& ring, int index) const {
    const Task task(launch_, ring);
    const int group = min(phase_.group_tasks.divide(index), launch_.most_groups);
    const uint8_t* record = offset_by(launch_.groups, group, launch_.record_bytes);
    ring.wait_until_free();
#pragma unroll 1
    for (int byte = 16 * threadIdx.x; byte < launch_.record_bytes; byte += 16 * kWarpSize)
      copy_16_async(smem_address(task.record() + byte), record + byte, true);
    if (threadIdx.x == 0) task.first_tile() = phase_.group_tasks.remainder(index) * phase_.task_tiles;
    __syncwarp();
    ring.mark_full();
    ring.advance();
  }

  __device__ __forceinline__ void load(const Task& task) {
    const GroupHeader group = task.group();
    const GroupedStage& stage = phase_.stages[group_width_index(group.size)];
    // Weights are read once, unless the expert has several groups.
    const uint64_t policy = group.expert_groups == 1 ? evict_first_policy() : evict_normal_policy();
    int input_rows[kThreadPairs];
    const GroupMember* members = &task.member(fresh_thread_index() / 8);
#pragma unroll
    for (int i = 0; i < kThreadPairs; ++i) input_rows[i] = launch_.row_pairs.divide(members[16 * i].pair);
    const int end = min(task.first_tile() + phase_.task_tiles, phase_.tiles);
#pragma unroll 1
    for (int tile = task.first_tile(); tile < end; ++tile) {
#pragma unroll 1
      for (int column = 0; column < phase_.columns; column += stage.columns, stages_.advance()) {
        const uint32_t base = stages_.buffer() * launch_.stage_bytes;
        const int turn = GroupedFormat::of<Codec>().turn_columns(group.size);
        const int columns = min(stage.columns, (phase_.columns - column + turn - 1) & -turn);
        stages_.wait_until_free();
        copy_metadata(stage, base, group.expert, tile, column);
        copy_weights(stage, base, group.expert, tile, column, columns, policy);
        wait_once();
        copy_inputs(base, input_rows, group.size, column, columns);
        stages_.mark_full();
      }
    }
  }

  // Rows outside the matrix repeat one of its own.
  __device__ int inside_matrix(int row) const { return min(max(row, 0), phase_.halves[0].rows - 1); }

  // Codes outside the row are zeros.
  __device__ __forceinline__ void copy_weights(const GroupedStage& stage, uint32_t base, int expert, int tile,
                                               int column, int columns, uint64_t policy) const {
    const uint32_t thread = fresh_thread_index();
    const Plane& weights = phase_.halves[thread / 64].weights;
    const int stride = static_cast<int>(weights.row_stride);
    const uint32_t row_bytes = phase_.halves[0].columns / 8 * kBits;
    const int first = (column - phase_.lead) / 8 * kBits;
    const uint8_t* from = weights.at(expert, 0) + first;
    const uint32_t to = smem_address(base + stage.weights + thread / 8 * stage.pitch);
    const int warp_bytes = 16 * stage.pitch;
    int rows[kGroupedConsumerWarps];
    const int first_row = phase_.row_at(kBits, tile, 0, thread / 64, thread / 8 % 8);
#pragma unroll
    for (int warp = 0; warp < kGroupedConsumerWarps; ++warp)
      rows[warp] = inside_matrix(first_row + phase_.warp_rows[warp]);
    const auto copy_rows = [&](int size, const auto& copy) {
#pragma unroll 1
      for (int byte = thread % 8 * size; byte < columns / 8 * kBits; byte += 8 * size) {
        const bool inside = uint32_t(first + byte) < row_bytes;
#pragma unroll
        for (int warp = 0; warp < kGroupedConsumerWarps; ++warp)
          copy(to + warp * warp_bytes + byte, offset_by(from + byte, rows[warp], stride), inside);
      }
    };
    if (phase_.wide) {
      copy_rows(
          16, [&](uint32_t place, const void* source, bool inside) { copy_line_async(place, source, inside, policy); });
    } else {
      copy_rows(4, [](uint32_t place, const void* source, bool inside) { copy_4_async(place, source, inside); });
    }
  }

  // Rows beyond the group keep what they held, and only spoil sums that nothing reads.
  __device__ __forceinline__ void copy_inputs(uint32_t base, const int (&rows)[kThreadPairs], int pairs, int column,
                                              int columns) const {
    const uint32_t thread = fresh_thread_index();
    const int width = group_width(group_width_index(pairs));
    uint32_t to = smem_address(base + thread / 8 * 128 + (thread % 8 ^ thread / 8 % 8) * 16);
#pragma unroll 1
    for (int at = column + thread % 8 * 8; at < column + columns; at += kSwizzleColumns, to += 128 * width) {
      const int own_pairs = pairs - int(thread / 8);
      const uint8_t* from = launch_.inputs.data + 2 * at;
#pragma unroll
      for (int i = 0; i < kThreadPairs; ++i) {
        if (i >= 2 && i % 2 == 0 && 16 * i >= pairs) break;
        const uint8_t* source = offset_by(from, rows[i], static_cast<int>(launch_.inputs.stride));
        if (16 * i < own_pairs) copy_16_async(to + 16 * 128 * i, source, at < launch_.input_columns);
      }
    }
  }

  // A thread brings the metadata of one row.
  __device__ __forceinline__ void copy_metadata(const GroupedStage& stage, uint32_t base, int expert, int tile,
                                                int column) const {
    const bool has_scales = Codec::kScaled && (!Codec::kExceptions || column == 0);
    const bool has_extras = phase_.has_extras && column == 0;
    if (!has_scales && !has_extras) return;
    const uint32_t thread = fresh_thread_index();
    const int half = thread / 8 % 2;
    const int row = inside_matrix(phase_.row_at(kBits, tile, thread / 16, half, thread % 8));
    const Matrix& matrix = phase_.halves[half];
    const uint32_t place = base + stage.metadata + thread * stage.metadata_pitch;
    if (has_scales) {
      const int first = phase_.block_at(column);
      const int blocks = min(phase_.block_at(column + stage.columns - 1), phase_.last_block) + 1 - first;
      const int size = dtype_bytes(scale_dtype_of<Codec>(matrix));
      copy_words(place, matrix.scale_row(expert, row) + first * size, blocks * size, phase_.scales_end[half]);
      if constexpr (Codec::kZeroPoints)
        copy_words(place + stage.second_field, matrix.zero_points.at(expert, row / 8) + 4 * first, 4 * blocks);
      if constexpr (Codec::kExceptions)
        copy_words(place + stage.second_field, matrix.exceptions.records.at(expert, row), sizeof(ExceptionRecord));
    }
    if (!has_extras) return;
    if (matrix.bias.data != nullptr)
      copy_words(place + stage.bias(), matrix.bias.at(expert, row), dtype_bytes(matrix.bias_dtype),
                 phase_.bias_end[half]);
    if (matrix.global_scales.data != nullptr)
      copy_words(place + stage.global_scale(), matrix.global_scales.at(expert, 0), sizeof(float));
  }

  // The aligned words that hold those bytes. A tensor may end inside the last.
  static __device__ __forceinline__ void copy_words(uint32_t place, const uint8_t* start, int bytes,
                                                    const uint8_t* tensor_end = nullptr) {
    const int skipped = reinterpret_cast<uintptr_t>(start) % 4;
    const uint8_t* from = start - skipped;
    int whole = (skipped + bytes + 3) & -4;
    if (tensor_end != nullptr && from + whole > tensor_end) {
      whole -= 4;
#pragma unroll 1
      for (int byte = max(whole, skipped); byte < skipped + bytes; ++byte)
        smem<uint8_t>(place + byte) = load_global(from + byte);
    }
#pragma unroll 1
    for (int byte = 0; byte < whole; byte += 4) copy_4_async(smem_address(place + byte), from + byte, true);
  }

  const GroupedLaunch& launch_;
  const GroupedPhase& phase_ = launch_.phase;
  BufferRing stages_ = stage_ring(launch_);
  int has_waited_ = false;
};

}  // namespace wd::cuda
