// Each warp streams its own stages through its own two buffers, with no producer and no barrier. While it multiplies
// one stage, the next is on its way. It takes new work ahead of time, so the stream never drains.
#pragma once

#include "cuda/expert_table.cuh"
#include "cuda/stage.cuh"

namespace wd::cuda {

// Columns [column, end) of one group's tile, which add up in one set of slots. An empty run means no more work.
struct Run {
  Group group;
  int row;
  int column;
  int end;
  int slots;
  int fresh = 1;  // the slots hold nothing yet

  __device__ bool exists() const { return group.bits != 0; }
};

// A slot is (row q, row q + 8) for each q.
using Slot = float2[8];

// The schedule gives:
//   low(), high()        the matrices of a tile's two halves
//   run_at(position)     the block's queue
//   tile_of(run)
//   starting(run)        a chance to prefetch; called once with the empty run, too
//   inputs(pair)         a pair's row of activations
//   slot(run, index)     where the sums of the group's member go
template <class Codec, class Schedule>
class Pipeline {
 public:
  __device__ Pipeline(const Schedule& schedule, const StreamPlan& plan, const ExpertTable& table, uint8_t* shared)
      : schedule_(schedule),
        plan_(plan),
        table_(table),
        source_(schedule.low(), schedule.high()),
        rings_(__cvta_generic_to_shared(shared) + plan.shared.rings),
        buffer_(schedule.warp * kRingStages * kStageBytes),
        reading_place_(kept(reading_place<Codec>())) {}

  // Asks for weights and scales only, so the down kernel can call it before its inputs exist.
  __device__ __forceinline__ void fill() {
    begin(schedule_.warp);
    copy_next(buffer_);
    current_ = next_;
    load_scales();
    advance();
    copy_next(buffer_ ^ kStageBytes);
  }

  __device__ __forceinline__ void start() { load_inputs(0); }

  __device__ const Run& current() const { return current_; }

  __device__ __forceinline__ void finish_run() {
    do {
      step();
    } while (current_.fresh == 0);
  }

 private:
  using Shape = StageShape<Codec>;
  static constexpr int kStageBytes = 2 * Shape::kHalfBytes;

  __device__ __forceinline__ void step() {
    wait_for_copies<kRingStages - 1>();
    __syncwarp();
    const StageScales<Codec> scales(stored_, scale_dtype_of<Codec>(schedule_.low()));
#pragma unroll 1
    for (int first = 0;;) {
      float sums[4];
      multiply_stage<Codec>(sums, rings_ + buffer_ + reading_place_, scales, inputs_);
      deposit(sums, first);
      first += kMmaPairs;
      if (first >= current_.group.size()) break;
      load_inputs(first);
    }
    __syncwarp();

    current_ = next_;
    load_inputs(0);
    load_scales();
    advance();
    copy_next(buffer_);
    buffer_ ^= kStageBytes;
  }

  __device__ __forceinline__ void begin(int position) {
    next_ = schedule_.run_at(position);
    source_.aim(schedule_.tile_of(next_));
    schedule_.starting(next_);
  }

  __device__ __forceinline__ void advance() {
    next_.fresh = 0;
    next_.column += Shape::kColumns;
    if (next_.column == next_.end) begin(table_.take_position());
  }

  __device__ __forceinline__ void copy_next(uint32_t buffer) {
    if (next_.exists()) {
      source_.prefetch_scales(next_.column);
      source_.copy(rings_ + buffer, next_.column, plan_.wide);
    }
    commit_copies();
  }

  // The source must still be aimed at the current run.
  __device__ __forceinline__ void load_scales() {
    if (current_.exists()) source_.load_scales(stored_, current_.column);
  }

  __device__ const uint16_t* input_row(int index) const {
    return schedule_.inputs(table_.member(current_.group.index(), index)) + inputs_.lane_column();
  }

  // The first 8 pairs' rows are looked up once for a run.
  __device__ __forceinline__ void load_inputs(int first) {
    const int index = first + lane_index() / 4;
    if (index < current_.group.size()) {
      if (first == 0 && current_.fresh != 0) input_row_ = input_row(index);
      inputs_.load(first == 0 ? input_row_ : input_row(index), current_.column, schedule_.low().columns);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void deposit(const float (&sums)[4], int first) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = first + lane_index() % 4 * 2 + i;
      if (index >= current_.group.size()) continue;
      float2& slot = schedule_.slot(current_, index)[lane_index() / 4];
      const float2 before = current_.fresh != 0 ? float2{} : slot;
      slot = {before.x + sums[i], before.y + sums[2 + i]};
    }
  }

  const Schedule& schedule_;
  const StreamPlan& plan_;
  const ExpertTable& table_;
  StageSource<Codec> source_;
  uint32_t rings_;
  uint32_t buffer_;  // from the start of the rings
  uint32_t reading_place_;
  const uint16_t* input_row_ = nullptr;
  Run current_;
  Run next_;
  StoredScales<Codec> stored_{};
  StageInputs<Codec> inputs_;
};

// Brings in what the end of a run will read.
__device__ __forceinline__ void prefetch_extras(const Matrix& matrix, int expert, int row) {
  if (matrix.bias.data != nullptr) prefetch_line(matrix.bias.at(expert, row));
  if (matrix.global_scales.data != nullptr) prefetch_line(matrix.global_scales.at(expert, 0));
}

}  // namespace wd::cuda
