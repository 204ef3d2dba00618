// neurons[pair, n] = activation(gate[e, n] . x[token], up[e, n] . x[token])
//
// A block owns an item: 8 neurons of one chosen expert, as 8 gate rows over 8 up rows (16 up rows where there is no
// gate), for every pair that chose the expert. Its warps take the stages in turn, so together they read whole rows, and
// each keeps its slice of x in registers from one item to the next. Their sums meet in shared memory, in warp order.
//
// Each chosen expert's gate and up weights are read once for every 32 of its pairs.
#include "cuda/launcher.h"
#include "cuda/pipeline.cuh"
#include "format/formats.h"

namespace wd::cuda {
namespace {

template <bool Gated>
struct GateUpSchedule {
  static constexpr int kNeurons = Gated ? kTileRows / 2 : kTileRows;
  const ExpertsStep& step;
  const GateUpPlan& plan;
  const ExpertTable& table;
  int warp;
  int groups;
  int items;
  int rounds_in_runs;  // the rest are dealt out singly, so that blocks differ by one item at most
  float2* slots;       // [2][warps][batch_pairs][8]: one half fills while the other is summed
  int flip = 0;

  __device__ Unit item(int round) const {
    const int run_log2 = round < rounds_in_runs ? plan.run_log2 : 0;
    const int index = (((round >> run_log2) * gridDim.x + blockIdx.x) << run_log2) + (round & ((1 << run_log2) - 1));
    if (index >= items) return {};
    const int group = plan.tiles.divide(index);
    return {table.group(group), (index - group * plan.tiles.divisor) * kNeurons, warp, round, 0};
  }

  __device__ Unit first() const { return item(0); }
  __device__ bool closes_slot(const Unit& unit) const { return unit.stage + plan.stream.warps >= plan.stream.stages; }
  __device__ bool opens_slot(const Unit& unit) const { return unit.stage == warp; }

  __device__ Unit after(const Unit& unit) const {
    if (!closes_slot(unit)) return {unit.group, unit.row, unit.stage + plan.stream.warps, unit.round, 0};
    if (unit.group.size() <= plan.batch_pairs) return item(unit.round + 1);
    return {unit.group.without_first(plan.batch_pairs), unit.row, warp, unit.round, 0};
  }

  __device__ HalfTile half(const Unit& unit, int which) const {
    if (Gated) return {which == 0 ? step.experts.gate : step.experts.up, unit.group.expert(), unit.row, 8};
    const int row = unit.row + 8 * which;
    return {step.experts.up, unit.group.expert(), row, step.experts.intermediate - row};
  }

  __device__ int pairs(const Unit& unit) const { return min(unit.group.size(), plan.batch_pairs); }
  __device__ const uint16_t* inputs(Member member) const { return step.x.row<uint16_t>(member.token()); }
  __device__ float2* slot_of(int owner, int index) const {
    return slots + ((flip * plan.stream.warps + owner) * plan.batch_pairs + index) * 8;
  }
  __device__ float2* slot(const Unit&, int index) const { return slot_of(warp, index); }

  __device__ void starting(const Unit& unit) const {
    if (!unit.exists()) {
      if (plan.release_late) release_next_kernel();
      prefetch_down();
    } else if (unit.stage == 0 && step.experts.up.bias.data != nullptr) {
      prefetch_line(step.experts.up.bias.at(unit.group.expert(), unit.row));
      if (step.experts.gate.bias.data != nullptr)
        prefetch_line(step.experts.gate.bias.at(unit.group.expert(), unit.row));
    }
  }

  // Keeps memory busy while this kernel drains and the next one starts. That one begins with the first groups.
  __device__ void prefetch_down() const {
    if (plan.prefetch_bytes == 0 || lane_index() != 0) return;
    const Matrix& down = step.experts.down;
    const int index = blockIdx.x * plan.stream.warps + warp;
    const int group = plan.prefetches_per_expert.divide(index);
    if (group >= groups) return;
    const int64_t offset = int64_t{index - group * plan.prefetches_per_expert.divisor} * plan.prefetch_bytes;
    prefetch_to_l2(down.weights.at(table.group(group).expert(), 0) + offset,
                   min(int64_t{plan.prefetch_bytes}, down.rows * down.weights.row_stride - offset));
  }

  // The warps take turns to start, so that no one warp falls behind.
  __device__ void activate(const Unit& unit, int leader) const {
    const int warps = plan.stream.warps;
    const int position = (warp >= leader ? warp - leader : warp - leader + warps) * kWarpSize + lane_index();
#pragma unroll 1
    for (int output = position; output < pairs(unit) * 8; output += warps * kWarpSize) {
      const Member member = table.member(unit.group, output / 8);
      float2 sum{};
#pragma unroll 4
      for (int owner = 0; owner < warps; ++owner) {
        const float2 part = slot_of(owner, output / 8)[output % 8];
        sum = {sum.x + part.x, sum.y + part.y};
      }
      const int neuron = unit.row + output % 8;
      step.store_neuron(member.token(), member.slot(), unit.group.expert(), neuron, sum.x, Gated ? sum.y : sum.x);
      if (!Gated && neuron + 8 < step.experts.intermediate) {
        step.store_neuron(member.token(), member.slot(), unit.group.expert(), neuron + 8, 0, sum.y);
      }
    }
  }
};

template <class Codec, bool Gated>
__global__ void __launch_bounds__(kMaxTileWarps* kWarpSize, 1)
    tile_gate_up(const __grid_constant__ ExpertsStep step, const __grid_constant__ GateUpPlan plan) {
  extern __shared__ __align__(128) uint8_t shared[];
  const ExpertTable table(shared + plan.stream.table_offset, step);
  table.clear();
  wait_for_earlier_kernels();
  if (!plan.release_late) release_next_kernel();
  const int groups = table.build(step);
  const int items = groups * plan.tiles.divisor;

  GateUpSchedule<Gated> schedule{.step = step,
                                 .plan = plan,
                                 .table = table,
                                 .warp = warp_index(),
                                 .groups = groups,
                                 .items = items,
                                 .rounds_in_runs = int(items / gridDim.x) >> plan.run_log2 << plan.run_log2,
                                 .slots = reinterpret_cast<float2*>(shared + plan.stream.slots_offset)};
  Pipeline<Codec, GateUpSchedule<Gated>> pipeline(schedule, plan.stream, shared);
  pipeline.fill();
  pipeline.start();
  for (int leader = 0; pipeline.current().exists();) {
    const Unit unit = pipeline.current();
    pipeline.step();
    if (!schedule.closes_slot(unit)) continue;
    __syncthreads();
    schedule.activate(unit, leader);
    schedule.flip ^= 1;
    leader = leader + 1 == plan.stream.warps ? 0 : leader + 1;
  }
}

}  // namespace

void launch_tile_gate_up(Launcher& launcher, const ExpertsStep& step, const GateUpPlan& plan) {
  with_codec(step.experts.format, [&]<class Codec>(Codec) {
    launcher.launch(step.experts.activation.gated() ? tile_gate_up<Codec, true> : tile_gate_up<Codec, false>,
                    {dim3(plan.stream.blocks), plan.stream.warps, plan.stream.shared_bytes}, step, plan);
  });
}

}  // namespace wd::cuda
