// neurons[pair, n] = activation(gate[e, n] . x[token], up[e, n] . x[token])
//
// An item is 8 neurons of one group, as 8 gate rows over 8 up rows (16 up rows where there is no gate). Items are
// ordered by neuron, then by group, and cut into equal runs for the blocks, so each block has its share of popular
// experts. A warp owns an item from its first stage to its activation, and meets no other warp. Only a block's last few
// items are spread over its warps by stages. Either way, the stages' sums are added in order.
//
// A group's gate and up weights are read once.
#include "cuda/launcher.h"
#include "cuda/pipeline.cuh"
#include "format/formats.h"

namespace wd::cuda {
namespace {

class GateUpSchedule {
 public:
  const int warp = warp_index();

  __device__ GateUpSchedule(const ExpertsStep& step, const GateUpPlan& plan, const ExpertTable& table, int groups,
                            uint8_t* shared)
      : step_(step),
        plan_(plan),
        table_(table),
        slots_(reinterpret_cast<Slot*>(shared + plan.stream.shared.slots)),
        groups_(groups),
        by_groups_(groups) {
    const int share = plan.blocks.divide(groups * plan.tiles);
    const int left_over = plan.blocks.remainder(groups * plan.tiles);
    const int first = blockIdx.x * share + min(int(blockIdx.x), left_over);
    first_tile_ = first / uint32_t(max(groups, 1));
    first_group_ = first - first_tile_ * groups;
    items_ = share + (blockIdx.x < left_over);
    whole_items_ = max(0, items_ - plan.spread_items);
  }

  __device__ const Matrix& low() const { return step_.experts.gate; }
  __device__ const Matrix& high() const { return step_.experts.up; }

  __device__ Run run_at(int position) const {
    const int spread = position - whole_items_;
    const int item = spread < 0 ? position : whole_items_ + plan_.stages.divide(spread);
    if (item >= items_) return {};
    Run run = item_at(item);
    const int stage = spread < 0 ? 0 : plan_.stages.remainder(spread);
    run.column = plan_.stream.column_of(stage);
    run.end = plan_.stream.column_of(spread < 0 ? plan_.stream.stages : stage + 1);
    run.slots = (spread < 0 ? warp : plan_.stream.warps + spread) << plan_.stream.group_log2;
    return run;
  }

  __device__ Tile tile_of(const Run& run) const { return {run.group.expert(), {run.row, high_row(run)}, kTileRows}; }
  __device__ const uint16_t* inputs(int pair) const {
    return step_.x.row<uint16_t>(uint32_t(plan_.stream.top_k.divide(pair)));
  }
  __device__ Slot& slot(const Run& run, int index) const { return slots_[run.slots + index]; }

  __device__ void starting(const Run& run) const {
    if (!run.exists()) {
      prefetch_down();
    } else if (!plan_.stream.plain && run.column <= 0) {
      prefetch_extras(low(), run.group.expert(), run.row);
      prefetch_extras(high(), run.group.expert(), run.row);
    }
  }

  __device__ bool is_whole_item(const Run& run) const { return run.slots == warp << plan_.stream.group_log2; }

  // Adds up `parts` sets of slots, and stores the item's neurons.
  __device__ __forceinline__ void activate(const Run& run, int parts) const {
#pragma unroll 1
    for (int index = lane_index() / 8; index < run.group.size(); index += kWarpSize / 8) {
      const int pair = table_.member(run.group.index(), index);
      float2 sum{};
#pragma unroll 4
      for (int part = 0; part < parts; ++part) {
        const float2 value = slot(run, (part << plan_.stream.group_log2) + index)[lane_index() % 8];
        sum = {sum.x + value.x, sum.y + value.y};
      }
      const int low_neuron = run.row + lane_index() % 8;
      const int high_neuron = high_row(run) + lane_index() % 8;
      if (!plan_.stream.plain) {
        const FastDivisor& top_k = plan_.stream.top_k;
        const float weight = step_.input_weight(top_k.divide(pair), top_k.remainder(pair));
        sum = {low().finish(run.group.expert(), low_neuron, sum.x, weight),
               high().finish(run.group.expert(), high_neuron, sum.y, weight)};
      }
      const Activation& activation = step_.experts.activation;
      uint16_t* neurons = step_.neurons.row<uint16_t>(pair);
      neurons[high_neuron] = float_to_bf16(activation(sum.x, sum.y));
      if (high_neuron != low_neuron) neurons[low_neuron] = float_to_bf16(activation(0.0F, sum.x));
    }
    __syncwarp();
  }

  // There are no more spread items than warps.
  __device__ __forceinline__ void activate_spread_items() const {
    if (whole_items_ + warp >= items_) return;
    Run run = item_at(whole_items_ + warp);
    run.slots = (plan_.stream.warps + warp * plan_.stream.stages) << plan_.stream.group_log2;
    activate(run, plan_.stream.stages);
  }

 private:
  __device__ Run item_at(int item) const {
    const int tile = by_groups_.divide(first_group_ + item);
    return {.group = table_.group(first_group_ + item - tile * groups_),
            .row = (first_tile_ + tile) * plan_.tile_neurons};
  }

  // Without a gate, the last tile may have only 8 rows left. It reads them twice.
  __device__ int high_row(const Run& run) const { return min(run.row + plan_.tile_neurons, high().rows) - 8; }

  // Keeps memory busy while this kernel drains and the next one starts. That one begins with the first groups.
  __device__ void prefetch_down() const {
    const int index = blockIdx.x * plan_.stream.warps + warp;
    const int group = plan_.prefetches_per_expert.divide(index);
    if (plan_.prefetch_bytes == 0 || group >= groups_ || lane_index() != 0) return;
    const Matrix& down = step_.experts.down;
    const int64_t offset = int64_t{plan_.prefetches_per_expert.remainder(index)} * plan_.prefetch_bytes;
    prefetch_to_l2(down.weights.at(table_.group(group).expert(), 0) + offset,
                   min(int64_t{plan_.prefetch_bytes}, down.rows * down.weights.row_stride - offset));
  }

  const ExpertsStep& step_;
  const GateUpPlan& plan_;
  const ExpertTable& table_;
  Slot* slots_;  // a group's worth for each warp, then for each stage of each spread item
  int groups_;
  SmallDivisor by_groups_;
  int first_tile_;
  int first_group_;
  int items_;
  int whole_items_;
};

template <class Codec>
__global__ void __launch_bounds__(kMaxTileWarps* kWarpSize, 1)
    tile_gate_up(const __grid_constant__ ExpertsStep step, const __grid_constant__ GateUpPlan plan) {
  extern __shared__ __align__(128) uint8_t shared[];
  const ExpertTable table(shared, step, plan.stream);
  table.clear();
  wait_for_earlier_kernels();
  release_next_kernel();
  const int groups = table.build();

  const GateUpSchedule schedule(step, plan, table, groups, shared);
  Pipeline<Codec, GateUpSchedule> pipeline(schedule, plan.stream, table, shared);
  pipeline.fill();
  pipeline.start();
  while (pipeline.current().exists()) {
    const Run run = pipeline.current();
    pipeline.finish_run();
    if (schedule.is_whole_item(run)) schedule.activate(run, 1);
  }
  __syncthreads();
  schedule.activate_spread_items();
}

}  // namespace

void launch_tile_gate_up(Launcher& launcher, const ExpertsStep& step, const GateUpPlan& plan) {
  ExpertsStep with_both_halves = step;
  if (!step.experts.activation.gated()) with_both_halves.experts.gate = step.experts.up;
  with_codec(step.experts.format, [&]<class Codec>(Codec) {
    launcher.launch(tile_gate_up<Codec>, {dim3(plan.stream.blocks), plan.stream.warps, plan.stream.shared.bytes},
                    with_both_halves, plan);
  });
}

}  // namespace wd::cuda
