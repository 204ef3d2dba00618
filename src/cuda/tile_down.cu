// y[token, d] = sum over slots of weight * (down[e, d] . neurons[pair] + bias[e, d])
//
// A block owns a tile of up to 16 outputs of every token. Its warps take parts of the chosen experts from a queue, and
// leave each pair's sums in a slot of its own. Each token's slots are then added in a fixed order, so there are no
// floating-point atomics, and a token's bits do not depend on the batch.
//
// Each chosen expert's down weights are read once. They depend only on the ids, so the first are on their way before
// the gate/up kernel has finished.
#include "cuda/launcher.h"
#include "cuda/pipeline.cuh"
#include "format/formats.h"

namespace wd::cuda {
namespace {

struct DownSchedule {
  const ExpertsStep& step;
  const DownPlan& plan;
  const ExpertTable& table;
  int warp;
  int tile_parts;
  float2* slots;  // [pair][part][8]

  __device__ int row_of(int round) const { return (round * gridDim.x + blockIdx.x) * plan.tile_rows; }
  __device__ int rows_from(int row) const { return min(plan.tile_rows, step.experts.hidden - row); }

  // The queue holds the parts of all the block's tiles, so a warp runs ahead into the next tile.
  __device__ Unit queued(int position, int round) const {
    while (position >= (round + 1) * tile_parts && row_of(round) < step.experts.hidden) ++round;
    if (row_of(round) >= step.experts.hidden) return {};
    const int index = position - round * tile_parts;
    const int group = plan.parts.divide(index);
    const int part = index - group * plan.parts.divisor;
    return {table.group(group), row_of(round), part * plan.part_stages, round, part};
  }

  __device__ Unit first() const { return queued(warp, 0); }

  __device__ Unit after(const Unit& unit) const {
    if (unit.stage + 1 < min((unit.part + 1) * plan.part_stages, plan.stream.stages)) {
      return {unit.group, unit.row, unit.stage + 1, unit.round, unit.part};
    }
    int taken = 0;
    if (lane_index() == 0) taken = atomicAdd(table.work_counter(), 1);
    return queued(plan.stream.warps + __shfl_sync(kAllLanes, taken, 0), unit.round);
  }

  __device__ HalfTile half(const Unit& unit, int which) const {
    return {step.experts.down, unit.group.expert(), unit.row + 8 * which, rows_from(unit.row) - 8 * which};
  }

  __device__ int pairs(const Unit& unit) const { return unit.group.size(); }
  __device__ const uint16_t* inputs(Member member) const { return step.neurons.row<uint16_t>(member.pair(step.top_k)); }
  __device__ bool opens_slot(const Unit& unit) const { return unit.stage == unit.part * plan.part_stages; }
  __device__ float2* slot(const Unit& unit, int index) const {
    return slots + (table.member(unit.group, index).pair(step.top_k) * plan.parts.divisor + unit.part) * 8;
  }

  __device__ void starting(const Unit& unit) const {
    const Plane& bias = step.experts.down.bias;
    if (bias.data != nullptr && unit.exists() && unit.stage == 0) prefetch_line(bias.at(unit.group.expert(), unit.row));
  }

  __device__ void load_pair_weights() const {
#pragma unroll 1
    for (int pair = threadIdx.x; pair < step.pairs(); pair += blockDim.x) {
      const int expert = table.pair_experts()[pair];
      if (expert < 0) continue;
      table.pair_weights()[pair] =
          step.output_weight(pair / step.top_k, pair % step.top_k) * step.experts.down.global_scale(expert);
    }
  }

  __device__ float pair_sum(int pair, int row) const {
    const float* values = &slots[pair * plan.parts.divisor * 8 + row % 8].x + row / 8;
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < plan.parts.divisor; first += plan.segment_parts) {
      const int end = min(first + plan.segment_parts, plan.parts.divisor);
      float segment = 0;
#pragma unroll 4
      for (int part = first; part < end; ++part) segment += values[part * kTileRows];
      sum += segment;
    }
    return sum;
  }

  // Eight lanes share an output, lane j taking slots j, j + 8 and so on, which keeps the kernel's tail short.
  __device__ void combine(int first_row) const {
    const Matrix& down = step.experts.down;
#pragma unroll 1
    for (int output = threadIdx.x / 8; output < step.tokens * kTileRows; output += blockDim.x / 8) {
      const int token = output / kTileRows;
      const int row = output % kTileRows;
      const bool inside = row < rows_from(first_row);
      float sum = 0;
#pragma unroll 1
      for (int slot = lane_index() % 8; inside && slot < step.top_k; slot += 8) {
        const int pair = token * step.top_k + slot;
        const int expert = table.pair_experts()[pair];
        if (expert < 0) continue;
        sum = fmaf(table.pair_weights()[pair], pair_sum(pair, row), sum);
        if (down.bias.data != nullptr)
          sum = fmaf(step.output_weight(token, slot), down.bias_at(expert, first_row + row), sum);
      }
      for (int distance = 1; distance < 8; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
      if (inside && lane_index() % 8 == 0) step.store_output(token, first_row + row, sum);
    }
  }
};

template <class Codec>
__global__ void __launch_bounds__(kMaxTileWarps* kWarpSize, 1)
    tile_down(const __grid_constant__ ExpertsStep step, const __grid_constant__ DownPlan plan) {
  extern __shared__ __align__(128) uint8_t shared[];
  const ExpertTable table(shared + plan.stream.table_offset, step);
  table.clear();
  const int groups = table.build(step);

  const DownSchedule schedule{.step = step,
                              .plan = plan,
                              .table = table,
                              .warp = warp_index(),
                              .tile_parts = groups * plan.parts.divisor,
                              .slots = reinterpret_cast<float2*>(shared + plan.stream.slots_offset)};
  Pipeline<Codec, DownSchedule> pipeline(schedule, plan.stream, shared);
  pipeline.fill();
  schedule.load_pair_weights();
  wait_for_earlier_kernels();
  release_next_kernel();
  pipeline.start();
  for (int round = 0; schedule.row_of(round) < step.experts.hidden; ++round) {
    if (round > 0) __syncthreads();
    while (pipeline.current().exists() && pipeline.current().round == round) pipeline.step();
    __syncthreads();
    schedule.combine(schedule.row_of(round));
  }
}

}  // namespace

void launch_tile_down(Launcher& launcher, const ExpertsStep& step, const DownPlan& plan) {
  with_codec(step.experts.format, [&]<class Codec>(Codec) {
    launcher.launch(tile_down<Codec>, {dim3(plan.stream.blocks), plan.stream.warps, plan.stream.shared_bytes}, step,
                    plan);
  });
}

}  // namespace wd::cuda
