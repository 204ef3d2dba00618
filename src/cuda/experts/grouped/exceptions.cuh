// Packed BF16 is widened with its rows' scales, which gives back the very BF16 weights. So the exceptions can be put in
// their places before the multiplication, and cost nothing for each pair.
#pragma once

#include <climits>

#include "cuda/experts/grouped/queue.cuh"
#include "format/widen.h"

namespace wd::cuda {

// Walks over the exceptions of one row of packed BF16, by rising column.
class ExceptionCursor {
 public:
  __device__ __forceinline__ void start(const Exceptions& exceptions, ExceptionRecord record) {
    next_ = record.second;
    left_ = record.listed() == 0 ? kInRecord : int(record.listed_within(exceptions.list_size));
    entry_ = record.first;
    advance_if(left_ != kInRecord || entry_ == 0, exceptions);
  }

  __device__ __forceinline__ void advance_if(bool wanted, const Exceptions& exceptions) {
    const bool listed = wanted && left_ > 0;
    const uint32_t in_record = left_ == kInRecord ? next_ : 0;
    entry_ = wanted ? in_record : entry_;
    load_global_if(listed, entry_, exceptions.list + next_);
    next_ = listed ? next_ + 1 : wanted ? 0 : next_;
    left_ -= listed;
  }

  // Among the matrix's own columns: one of an earlier shard is negative.
  __device__ int column(const Exceptions& exceptions) const {
    return entry_ == 0 ? INT_MAX : int(entry_ >> 16) - int(exceptions.first_column);
  }
  __device__ uint32_t bits() const { return entry_ & 0xffffU; }

 private:
  static constexpr int kInRecord = -1;
  uint32_t entry_;
  uint32_t next_;
  int left_;
};

// A lane's row of each half.
class PackedRows {
 public:
  __device__ explicit PackedRows(const GroupedPhase& phase) : phase_(phase) {}

  __device__ __forceinline__ void start(int half, int scale, ExceptionRecord record) {
    scales_[half] = scale;
    cursors_[half].start(phase_.halves[half].exceptions, record);
    if (half == 0) return;
    has_large_scale_ = __any_sync(kAllLanes, max(scales_[0], scales_[1]) > kMostScale);
    find_next_patch();
  }

  __device__ uint32_t operand(int half) const { return power(min(max(scales_[half], kLeastScale), kMostScale) - 15); }
  // What is left of the scale, for the sums.
  __device__ float factor(int half) const { return float_from_bits(power(min(scales_[half] - kLeastScale, 0)) << 16); }

  // Completes the steps from `column` on. The whole warpgroup waits for this, so no lane branches on its own.
  template <int Steps>
  __device__ __forceinline__ void patch(Bf16Pairs (&weights)[Steps][2], int column) {
    const int end = column + Steps * kGroupedStepColumns;
    if (next_patch_ >= end && !has_large_scale_) return;
    if (has_large_scale_) {
#pragma unroll
      for (int i = 0; i < 2 * Steps; ++i) {
        const int scale = scales_[i % 2];
        for (uint32_t& pair : weights[i / 2][i % 2].pair)
          pair = multiply_pairs(pair, scale == 255 ? 0x7fc07fc0U : power(max(scale - kMostScale, 0)));
      }
    }
#pragma unroll 1
    for (; next_patch_ < end; find_next_patch()) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Exceptions& exceptions = phase_.halves[half].exceptions;
        const int at = cursors_[half].column(exceptions);
        const uint32_t addend = cursors_[half].bits() << (at & 1) * 16;
        const int index = at < int(exceptions.columns) ? ((at - column) >> 1) - lane_index() % 4 * 4 : -1;
#pragma unroll
        for (int i = 0; i < 4 * Steps; ++i) {
          uint32_t& pair = weights[i / 4][half].pair[i % 4];
          if (index == i / 4 * 16 + i % 4) pair = fma_pairs(addend, power(max(kLeastScale - scales_[half], 0)), pair);
        }
        cursors_[half].advance_if(at < end, exceptions);
      }
    }
  }

 private:
  // Beyond these scales the weights would underflow, or the operand overflow.
  static constexpr int kLeastScale = 15;
  static constexpr int kMostScale = 142;

  static __device__ uint32_t power(int exponent) { return (127 + exponent) * 0x00800080U; }

  __device__ __forceinline__ void find_next_patch() {
    const int next =
        min(cursors_[0].column(phase_.halves[0].exceptions), cursors_[1].column(phase_.halves[1].exceptions));
    next_patch_ = __reduce_min_sync(kAllLanes, next);
  }

  const GroupedPhase& phase_;
  int scales_[2];
  ExceptionCursor cursors_[2];
  int next_patch_;        // the first column at which any of the warp's rows has an exception
  bool has_large_scale_;  // in any of them
};

}  // namespace wd::cuda
