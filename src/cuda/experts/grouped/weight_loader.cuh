// Two warps each bring half of every box of weights, with its metadata, and the first also claims the block's tasks. A
// load of the consumers' own would queue behind a ring's worth of these.
#pragma once

#include "cuda/experts/grouped/queue.cuh"
#include "cuda/ptx/tma.cuh"

namespace wd::cuda {

template <class Codec>
class WeightLoader {
 public:
  __device__ WeightLoader(const GroupedLaunch& launch, int half) : launch_(launch), half_(half) {}

  __device__ __forceinline__ void run() {
    BufferRing tasks = BufferRing::of_tasks(phase_);
    BufferRing next_tasks = tasks;
    // A block's first two tasks are its own. Later ones are claimed a task ahead, which hides the trip to L2.
    uint32_t claimed = blockIdx.x - gridDim.x;
    if (half_ == 0) publish(next_tasks, blockIdx.x);
    for (;; tasks.pass()) {
      if (half_ == 0) publish(next_tasks, __shfl_sync(kAllLanes, claimed, 0) + 2 * gridDim.x);
      tasks.wait_until_full();
      const Task task(phase_, tasks);
      if (task.pairs() == 0) break;
      if (threadIdx.x == 0)
        asm volatile("atom.inc.relaxed.gpu.global.u32 %0, [%1], 0x7fffffff;"
                     : "=r"(claimed)
                     : "l"(launch_.claimed_tasks));
      const int expert = __shfl_sync(kAllLanes, task.group().expert, 0);
      // Weights are read once, unless the expert has several groups.
      const bool once = __shfl_sync(kAllLanes, task.group().expert_groups, 0) == 1;
      task.for_each_tile(phase_, [&](int tile) { load_tile(expert, phase_.first_row(tile, half_), once); });
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  static constexpr int kBits = Codec::Element::kBits;
  static constexpr int kBoxColumns = kSwizzleBytes * 8 / kBits;
  static constexpr int kHalfBytes = kWeightBoxBytes / 2;

  __device__ __forceinline__ void publish(BufferRing& ring, int index) const {
    const Task task(phase_, ring);
    const int group = min(phase_.group_tasks.divide(index), launch_.most_groups);
    const uint8_t* record = offset_by(launch_.groups, group, launch_.record_bytes);
    ring.wait_until_free();
#pragma unroll 1
    for (int byte = 16 * threadIdx.x; byte < launch_.record_bytes; byte += 16 * kWarpSize)
      copy_16_async(smem_address(task.record() + byte), record + byte, true);
    if (threadIdx.x == 0) task.first_tile() = phase_.group_tasks.remainder(index) * phase_.task_tiles;
    __syncwarp();
    ring.pass_as_full();
  }

  __device__ __forceinline__ void load_tile(int expert, int row, bool once) {
#pragma unroll 1
    for (int box = 0; box < phase_.boxes; ++box) {
      const uint32_t to = smem_address(boxes_.buffer() * kWeightBoxBytes + half_ * kHalfBytes);
      const int byte = box * kSwizzleBytes - phase_.lead / 8 * kBits;
      const uint64_t policy = once ? evict_first_policy() : evict_normal_policy();
      boxes_.wait_until_free();
      if (!phase_.by_tma) {
        copy_weights(to, expert, row, byte, policy);
      } else if constexpr (has_tma(kCodeVersion)) {
        if (elect_one()) {
          expect_bytes(boxes_.full_barrier(), kHalfBytes);
          tma_load_box(to, &launch_.maps[half_], byte, row, expert, boxes_.full_barrier(), policy);
        }
      }
      const uint32_t metadata = phase_.metadata_offset + boxes_.buffer() * phase_.metadata.bytes;
      if (Codec::kScaled && (!Codec::kExceptions || box == 0)) copy_scales(metadata, expert, row, box * kBoxColumns);
      if ((Codec::kExceptions || phase_.has_extras) && box == 0) copy_extras(metadata, expert, row);
      __syncwarp();
      boxes_.pass_as_full();
    }
  }

  __device__ bool exists(int row) const { return uint32_t(row) < uint32_t(phase_.halves[0].rows); }

  // As TMA would: swizzled, with zeros for what lies outside the matrix.
  __device__ __forceinline__ void copy_weights(uint32_t to, int expert, int first_row, int first_byte,
                                               uint64_t policy) const {
    const auto copy_all = [&](uint32_t size, const auto& copy) {
      const uint32_t lane_byte = fresh_lane_index() * size;
      const int byte = first_byte + int(lane_byte % kSwizzleBytes);
      const bool in_row = uint32_t(byte) < uint32_t(matrix_.columns / 8 * kBits);
      const uint8_t* from = matrix_.weights.at(expert, 0) + byte;
#pragma unroll 4
      for (uint32_t row = lane_byte / kSwizzleBytes; row < kGroupedHalfRows; row += size * kWarpSize / kSwizzleBytes) {
        copy(to + row * kSwizzleBytes + (lane_byte % kSwizzleBytes ^ row % 8 * 16),
             offset_by(from, first_row + row, static_cast<int>(matrix_.weights.row_stride)),
             in_row && exists(first_row + row));
      }
    };
    if (phase_.wide) {
      copy_all(16,
               [&](uint32_t place, const void* from, bool inside) { copy_line_async(place, from, inside, policy); });
    } else {
      copy_all(4, [](uint32_t place, const void* from, bool inside) { copy_4_async(place, from, inside); });
    }
  }

  // Calls visit(row, its metadata) for the lane's three rows. One outside the matrix keeps stale bytes, which spoil
  // only sums that nothing reads.
  template <class Visitor>
  __device__ __forceinline__ void for_each_row(uint32_t metadata, int first_row, const Visitor& visit) const {
    const uint32_t lane = fresh_lane_index();
#pragma unroll 1
    for (int row = lane; row < kGroupedHalfRows; row += kWarpSize) {
      if (exists(first_row + row))
        visit(first_row + row, metadata + (half_ * kGroupedHalfRows + row) * phase_.metadata.pitch);
    }
  }

  __device__ __forceinline__ void copy_scales(uint32_t metadata, int expert, int first_row, int column) const {
    const int first = phase_.block_at(column);
    const int blocks = min(phase_.block_at(column + kBoxColumns - 1), phase_.last_block) + 1 - first;
    const int size = dtype_bytes(scale_dtype_of<Codec>(matrix_));
    const uint8_t* scales = matrix_.scales.at(expert, 0) + first * size;
    for_each_row(metadata, first_row, [&](int row, uint32_t place) {
      const int scale_row = (row + matrix_.row_offset) >> matrix_.block_rows_log2;
      copy_words(place, offset_by(scales, scale_row, static_cast<int>(matrix_.scales.row_stride)), blocks * size,
                 phase_.scales_end[half_]);
    });
    const int octet = fresh_lane_index();
    if (Codec::kZeroPoints && 8 * octet < kGroupedHalfRows && exists(first_row + 8 * octet)) {
      const int place =
          phase_.metadata.zero_points + (half_ * kGroupedHalfRows / 8 + octet) * phase_.metadata.zero_point_pitch;
      copy_words(metadata + place, matrix_.zero_points.at(expert, first_row / 8 + octet) + 4 * first, 4 * blocks);
    }
  }

  __device__ __forceinline__ void copy_extras(uint32_t metadata, int expert, int first_row) const {
    for_each_row(metadata, first_row, [&](int row, uint32_t place) {
      const auto copy = [&](int offset, const uint8_t* from) {
        copy_4_async(smem_address(place + offset), from, true);
      };
      for (int word = 0; word < 8 && Codec::kExceptions; word += 4)
        copy(phase_.metadata.exceptions + word, matrix_.exceptions.records.at(expert, row) + word);
      if (matrix_.global_scales.data != nullptr) copy(phase_.metadata.extras, matrix_.global_scales.at(expert, 0));
      if (matrix_.bias.data != nullptr)
        copy_words(place + phase_.metadata.extras + 4, matrix_.bias.at(expert, row), dtype_bytes(matrix_.bias_dtype),
                   phase_.bias_end[half_]);
    });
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
    // This warp runs an instruction in about five cycles, so the usual few words take no loop.
    constexpr int kUsualBytes = Codec::kSpan >= 128 ? 4 : (kBits == 8 ? 8 : 20);
#pragma unroll
    for (int byte = 0; byte < kUsualBytes; byte += 4)
      copy_word_if(smem_address(place) + byte, from + byte, byte < whole);
#pragma unroll 1
    for (int byte = kUsualBytes; byte < whole; byte += 4) copy_4_async(smem_address(place + byte), from + byte, true);
  }

  const GroupedLaunch& launch_;
  const GroupedPhase& phase_ = launch_.phase;
  const int half_;
  const Matrix& matrix_ = phase_.halves[half_];
  BufferRing boxes_ = BufferRing::of_boxes(phase_);
};

}  // namespace wd::cuda
