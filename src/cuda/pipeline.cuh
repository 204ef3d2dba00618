// Each warp streams its own stages through its own two buffers, with no producer and no barrier. While it multiplies
// one stage, the next is on its way; the schedule runs ahead across tiles and experts, so the stream never drains.
#pragma once

#include "cuda/expert_table.cuh"
#include "cuda/stage.cuh"

namespace wd::cuda {

// One stage of one tile. A group of size 0 means that the warp has no more work.
struct Unit {
  Group group;
  int row;
  int stage;
  int round;  // counts the block's items or tiles
  int part;

  __device__ bool exists() const { return group.size() != 0; }
};

// The schedule gives:
//   first(), after(unit)      the warp's units
//   half(unit, 0 or 1)        their rows
//   pairs(unit)               how many of the group's members they serve
//   inputs(member)            a member's row of activations
//   slot(unit, i), opens_slot(unit)   where member i's sums go, as (row q, row q + 8) for each q, and whether they
//                                     replace what is there
//   starting(unit)            a chance to prefetch; called with the unit that does not exist, too
template <class Codec, class Schedule>
class Pipeline {
 public:
  __device__ Pipeline(const Schedule& schedule, const StreamPlan& plan, uint8_t* shared)
      : schedule_(schedule),
        plan_(plan),
        buffer_(__cvta_generic_to_shared(shared) + schedule.warp * kRingStages * kStageBytes),
        other_buffer_(buffer_ + kStageBytes),
        policy_(l2_policy(plan.evict_first)) {}

  // Asks for weights only, so the down kernel can call it before its inputs exist.
  __device__ __forceinline__ void fill() {
    current_ = schedule_.first();
    copy_weights(current_, buffer_);
    load_scales(current_);
    next_ = current_.exists() ? schedule_.after(current_) : current_;
    copy_weights(next_, other_buffer_);
  }

  __device__ __forceinline__ void start() {
    load_inputs(current_, 0);
    advance_scales();
  }

  __device__ const Unit& current() const { return current_; }

  __device__ __forceinline__ void step() {
    wait_for_copies<kRingStages - 1>();
    __syncwarp();
    const int pairs = schedule_.pairs(current_);
#pragma unroll 1
    for (int first = 0;;) {
      float sums[4];
      multiply_stage<Codec>(sums, buffer_, scales_, inputs_);
      deposit(sums, first, pairs);
      first += kMmaPairs;
      if (first >= pairs) break;
      load_inputs(current_, first);
    }
    __syncwarp();

    const bool same_inputs =
        pairs <= kMmaPairs && next_.group.bits == current_.group.bits && next_.stage == current_.stage;
    current_ = next_;
    if (!same_inputs) load_inputs(current_, 0);
    if (current_.exists()) next_ = schedule_.after(current_);
    copy_weights(next_, buffer_);
    const uint32_t refilled = buffer_;
    buffer_ = other_buffer_;
    other_buffer_ = refilled;
    advance_scales();
  }

 private:
  using Shape = StageShape<Codec>;
  static constexpr int kStageBytes = 2 * Shape::kHalfBytes;

  __device__ int column_of(const Unit& unit) const { return unit.stage * Shape::kColumns - plan_.lead; }

  __device__ __forceinline__ void copy_weights(const Unit& unit, uint32_t buffer) {
    if (unit.exists()) {
      copy_half<Codec>(buffer, schedule_.half(unit, 0), column_of(unit), plan_.wide, policy_);
      copy_half<Codec>(buffer + Shape::kHalfBytes, schedule_.half(unit, 1), column_of(unit), plan_.wide, policy_);
    }
    commit_copies();
    if (current_.exists()) schedule_.starting(unit);
  }

  __device__ __forceinline__ void load_scales(const Unit& unit) {
    if (!unit.exists()) return;
    stored_[0].load(schedule_.half(unit, 0), column_of(unit));
    stored_[1].load(schedule_.half(unit, 1), column_of(unit));
  }

  // Scales are loaded a whole stage before they are decoded, so nothing waits for them.
  __device__ __forceinline__ void advance_scales() {
    const wd_dtype dtype = scale_dtype_of<Codec>(schedule_.half(current_, 1).matrix);
    scales_[0].decode(stored_[0], dtype);
    scales_[1].decode(stored_[1], dtype);
    load_scales(next_);
  }

  __device__ __forceinline__ void load_inputs(const Unit& unit, int first) {
    const int index = first + lane_index() / 4;
    if (index < schedule_.pairs(unit)) {
      inputs_.load(schedule_.inputs(schedule_.table.member(unit.group, index)), column_of(unit),
                   schedule_.half(unit, 1).matrix.columns);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void deposit(const float (&sums)[4], int first, int pairs) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = first + lane_index() % 4 * 2 + i;
      if (index >= pairs) continue;
      float2* slot = schedule_.slot(current_, index) + lane_index() / 4;
      const float2 before = schedule_.opens_slot(current_) ? float2{} : *slot;
      *slot = {before.x + sums[i], before.y + sums[2 + i]};
    }
  }

  const Schedule& schedule_;
  const StreamPlan& plan_;
  uint32_t buffer_;
  uint32_t other_buffer_;
  uint64_t policy_;
  Unit current_;
  Unit next_;
  StoredScales<Codec> stored_[2];
  RowScales<Codec> scales_[2];
  StageInputs<Codec> inputs_;
};

}  // namespace wd::cuda
