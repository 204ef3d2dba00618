// Each warp streams its own stages through its own two buffers, with no producer and no barrier. While it multiplies
// one stage, the next is on its way. It takes new work ahead of time, so the stream never drains.
#pragma once

#include "cuda/experts/expert_table.cuh"
#include "cuda/experts/tile/epilogue.cuh"
#include "cuda/experts/tile/exceptions.cuh"
#include "cuda/experts/tile/stage.cuh"

namespace wd::cuda {

// Columns [column, end) of one group's tile, which add up in one set of slots. An empty run means no more work.
struct Run {
  Group group;
  uint32_t packed;  // registers are short
  int column;
  int end;

  static __device__ Run of(Group group, int row, int slots, int column, int end) {
    return {group, uint32_t(row) << 12 | slots, column, end};
  }
  __device__ bool exists() const { return group.size() != 0; }
  __device__ bool fresh() const { return (group.bits & Group::kSpareBit) == 0; }  // the slots hold nothing yet
  __device__ int row() const { return packed >> 12; }
  __device__ int slots() const { return packed & 4095; }
};

// The schedule gives:
//   low(), high()        the matrices of a tile's two halves; kOneMatrix as for StageSource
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
        exceptions_(schedule.low(), schedule.high()),
        rings_(__cvta_generic_to_shared(shared) + plan.shared.rings),
        buffer_(schedule.warp * kWarpStages * kStageBytes),
        reading_place_(kept(reading_place<Codec>())) {}

  // Asks for weights and scales only, so the down kernel can call it before its inputs exist.
  __device__ __forceinline__ void fill() {
    begin(schedule_.warp);
    copy_next(buffer_);
    current_ = next_;
    load_scales();
  }

  // Loads return in order, so the first inputs are asked for before more weights.
  __device__ __forceinline__ void start() {
    load_inputs(0);
    advance();
    copy_next(other_buffer());
  }

  __device__ const Run& current() const { return current_; }

  __device__ __forceinline__ Run finish_run() {
    for (;;) {
      const Run run = current_;
      step();
      if (current_.fresh()) return run;
    }
  }

 private:
  using Shape = StageShape<Codec>;
  static constexpr int kStageBytes = 2 * Shape::kHalfBytes;

  __device__ uint32_t other_buffer() const {
    constexpr bool kPowerOfTwo = (kStageBytes & (kStageBytes - 1)) == 0;
    return kPowerOfTwo ? buffer_ ^ kStageBytes : (2 * kWarpStages * schedule_.warp + 1) * kStageBytes - buffer_;
  }

  // FP8 is widened once for 16 pairs. Other formats would gain little, and run out of registers.
  __device__ bool doubles_up(int first) const {
    using Element = typename Codec::Element;
    return std::is_same_v<Element, E4m3Element> && current_.group.size() - first > kMmaPairs;
  }

  // Returns how many pairs it served.
  template <int QuadPairs>
  __device__ __forceinline__ int multiply(const StageScales<Codec>& scales, int first) {
    const uint32_t place = rings_ + buffer_ + reading_place_;
    float sums[QuadPairs][4] = {};
    multiply_steps<Codec, 0>(sums, place, scales, inputs_);
    if constexpr (QuadPairs == 2) {
      load_two_pairs(first, current_.column + Shape::kColumns / 2);
      multiply_steps<Codec, Shape::kSteps / 2>(sums, place, scales, inputs_);
    }
    if constexpr (QuadPairs == 1) exceptions_.add_to(sums[0], inputs_, current_.column);
#pragma unroll
    for (int i = 0; i < QuadPairs; ++i) deposit(sums[i], first + i * kMmaPairs);
    return QuadPairs * kMmaPairs;
  }

  __device__ __forceinline__ void step() {
    if (current_.fresh()) exceptions_.receive();
    wait_for_copies<kWarpStages - 1>();
    __syncwarp();
    const StageScales<Codec> scales(stored_, scale_dtype_of<Codec>(schedule_.low()));
#pragma unroll 1
    for (int first = 0;;) {
      first += doubles_up(first) ? multiply<2>(scales, first) : multiply<1>(scales, first);
      if (first >= current_.group.size()) break;
      load_inputs(first);
    }
    __syncwarp();

    current_ = next_;
    load_inputs(0);
    load_scales();
    advance();
    copy_next(buffer_);
    buffer_ = other_buffer();
  }

  __device__ __forceinline__ void begin(int position) {
    next_ = schedule_.run_at(position);
    source_.aim(schedule_.tile_of(next_));
    schedule_.starting(next_);
  }

  __device__ __forceinline__ void advance() {
    next_.group.bits |= Group::kSpareBit;
    next_.column += Shape::kColumns;
    if (next_.column == next_.end) begin(table_.take_position());
  }

  __device__ __forceinline__ void copy_next(uint32_t buffer) {
    if (next_.exists()) {
      // Wide blocks share a line among many stages, and prefetches of one line queue up.
      if (Shape::kSpan < 128 || next_.fresh()) source_.prefetch_scales(next_.column);
      if (Codec::kExceptions && next_.fresh()) exceptions_.prefetch(schedule_.tile_of(next_));
      source_.copy(rings_ + buffer, next_.column, plan_.wide);
    }
    commit_copies();
  }

  // The source must still be aimed at the current run.
  __device__ __forceinline__ void load_scales() {
    if (!current_.exists()) return;
    source_.load_scales(stored_, current_.column);
    if (Codec::kExceptions && current_.fresh()) exceptions_.request(schedule_.tile_of(current_));
  }

  __device__ const uint16_t* input_row(int index) const {
    return schedule_.inputs(table_.member(current_.group, index)) + inputs_.lane_column();
  }

  __device__ __forceinline__ void load_inputs(int first) {
    if (doubles_up(first)) return load_two_pairs(first, current_.column);
    const int index = first + lane_index() / 4;
    if (index < current_.group.size()) {
      inputs_.template load<1>(0, input_row(index), current_.column, schedule_.low().columns);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void load_two_pairs(int first, int column) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = first + i * kMmaPairs + lane_index() / 4;
      if (i == 0 || index < current_.group.size())
        inputs_.template load<2>(i, input_row(index), column, schedule_.low().columns);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void deposit(const float (&sums)[4], int first) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int index = first + lane_index() % 4 * 2 + i;
      if (index >= current_.group.size()) continue;
      float2& slot = schedule_.slot(current_, index)[lane_index() / 4];
      const float2 before = current_.fresh() ? float2{} : slot;
      slot = {before.x + sums[i], before.y + sums[2 + i]};
    }
  }

  const Schedule& schedule_;
  const StreamPlan& plan_;
  const ExpertTable& table_;
  StageSource<Codec, Schedule::kOneMatrix> source_;
  TileExceptions<Codec> exceptions_;
  uint32_t rings_;
  uint32_t buffer_;  // from the start of the rings
  uint32_t reading_place_;
  Run current_;
  Run next_;
  StoredScales<Codec> stored_{};
  StageInputs<Codec> inputs_;
};

}  // namespace wd::cuda
