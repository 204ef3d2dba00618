// y[token, d] = sum over slots of weight * (down[e, d] . neurons[pair] + bias[e, d])
//
// A block owns a few tiles, each up to 16 outputs of every token. Its warps take parts of the groups from a queue, and
// leave each pair's sums in a slot of its own. Each token's slots are then added in a fixed order, so there are no
// floating-point atomics, and a token's bits do not depend on the batch.
//
// A group's down weights are read once. They depend only on the ids, so the first are on their way before the gate/up
// kernel has finished.
#include "cuda/launcher.h"
#include "cuda/pipeline.cuh"
#include "format/formats.h"

namespace wd::cuda {
namespace {

__device__ __forceinline__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// Sums over the lanes that share lane % 4. Each lane ends with one of the four sums: number lane / 8.
__device__ __forceinline__ float sum_over_eight_lanes(const float (&values)[4]) {
  const auto trade = [](float low, float high, int distance) {
    const bool keeps_high = (lane_index() & distance) != 0;
    return (keeps_high ? high : low) + __shfl_xor_sync(kAllLanes, keeps_high ? low : high, distance);
  };
  const float half = trade(trade(values[0], values[2], 16), trade(values[1], values[3], 16), 8);
  return half + __shfl_xor_sync(kAllLanes, half, 4);
}

// The last warps do this, while the first builds the table.
__device__ __forceinline__ void fetch_pair_weights(const ExpertsStep& step, const StreamPlan& plan, uint8_t* shared) {
  float* weights = reinterpret_cast<float*>(shared + plan.shared.pair_weights);
#pragma unroll 1
  for (int pair = blockDim.x - 1 - threadIdx.x; pair < step.pairs(); pair += blockDim.x) {
    weights[pair] = step.output_weight(plan.top_k.divide(pair), plan.top_k.remainder(pair));
  }
}

class DownSchedule {
 public:
  const int warp = warp_index();

  __device__ DownSchedule(const ExpertsStep& step, const DownPlan& plan, const ExpertTable& table, int groups,
                          uint8_t* shared)
      : step_(step), plan_(plan), table_(table), shared_(shared), groups_(groups), by_groups_(groups) {}

  __device__ const Matrix& low() const { return step_.experts.down; }
  __device__ const Matrix& high() const { return step_.experts.down; }

  __device__ int row_of(int tile) const { return (blockIdx.x * plan_.block_tiles + tile) * plan_.tile_rows; }
  __device__ bool owns(int tile) const { return tile < plan_.block_tiles && row_of(tile) < low().rows; }

  // The queue holds the parts of all the block's tiles, so a warp runs ahead into the next round.
  __device__ Run run_at(int position) const {
    const int item = plan_.parts.divide(position);
    const int part = plan_.parts.remainder(position);
    const int tile = by_groups_.divide(item);
    if (groups_ == 0 || !owns(tile)) return {};
    return {.group = table_.group(item - tile * groups_),
            .row = row_of(tile),
            .column = plan_.stream.column_of(part * plan_.part_stages),
            .end = plan_.stream.column_of(min((part + 1) * plan_.part_stages, plan_.stream.stages)),
            .slots = first_slot(tile) + part};
  }

  __device__ Tile tile_of(const Run& run) const {
    return {run.group.expert(), {run.row, run.row + 8}, rows_from(run.row)};
  }
  __device__ const uint16_t* inputs(int pair) const { return step_.neurons.row<uint16_t>(uint32_t(pair)); }
  __device__ Slot& slot(const Run& run, int index) const {
    return slots()[run.slots + table_.member(run.group.index(), index) * plan_.parts.divisor];
  }

  __device__ void starting(const Run& run) const {
    if (!plan_.stream.plain && run.exists() && run.column <= 0) prefetch_extras(low(), run.group.expert(), run.row);
  }

  // A warp takes one token of one tile at a time.
  __device__ __forceinline__ void combine_round(int first_tile) const {
    int tile = first_tile;
#pragma unroll 1
    for (int token = warp;; token += plan_.stream.warps) {
#pragma unroll 1
      for (; token >= step_.tokens; token -= step_.tokens) ++tile;
      if (tile >= first_tile + plan_.round_tiles.divisor || !owns(tile)) return;
      combine(tile, token);
    }
  }

 private:
  __device__ Slot* slots() const { return reinterpret_cast<Slot*>(shared_ + plan_.stream.shared.slots); }
  __device__ int first_slot(int tile) const {
    return plan_.round_tiles.remainder(tile) * step_.pairs() * plan_.parts.divisor;
  }
  __device__ int rows_from(int row) const { return min(plan_.tile_rows, low().rows - row); }

  // A quarter of a slot holds these rows.
  static __device__ int row_in_quarter(int value) { return lane_index() % 4 * 2 + value / 2 + value % 2 * 8; }

  __device__ __forceinline__ float4 sum_parts(const Slot* parts) const {
    float4 sum{};
    float4 segment{};
#pragma unroll 1
    for (int part = 0, end = plan_.segment_parts; part < plan_.parts.divisor; ++part) {
      segment = segment + reinterpret_cast<const float4*>(parts[part])[lane_index() % 4];
      if (part + 1 != end) continue;
      sum = sum + segment;
      segment = {};
      end += plan_.segment_parts;
    }
    return sum + segment;
  }

  // Quad j takes the token's slots j, j + 8 and so on.
  __device__ __forceinline__ void combine(int tile, int token) const {
    const int first_row = row_of(tile);
    float sums[4] = {};
#pragma unroll 1
    for (int slot = lane_index() / 4; slot < step_.top_k; slot += 8) {
      const int pair = token * step_.top_k + slot;
      const int expert = table_.pair_experts()[pair];
      if (expert < 0) continue;
      const float weight = reinterpret_cast<const float*>(shared_ + plan_.stream.shared.pair_weights)[pair];
      const float4 dots = sum_parts(slots() + first_slot(tile) + pair * plan_.parts.divisor);
      float values[4] = {dots.x, dots.y, dots.z, dots.w};
      if (!plan_.stream.plain) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          values[i] = low().finish(expert, min(first_row + row_in_quarter(i), low().rows - 1), values[i], 1);
      }
      for (int i = 0; i < 4; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
    }
    const float sum = sum_over_eight_lanes(sums);
    const int row = row_in_quarter(lane_index() / 8);
    if ((lane_index() & 4) == 0 && row < rows_from(first_row)) step_.store_output(token, first_row + row, sum);
  }

  const ExpertsStep& step_;
  const DownPlan& plan_;
  const ExpertTable& table_;
  uint8_t* shared_;  // its slots are [tile of the round][pair][part]
  int groups_;
  SmallDivisor by_groups_;
};

template <class Codec>
__global__ void __launch_bounds__(kMaxTileWarps* kWarpSize, 1)
    tile_down(const __grid_constant__ ExpertsStep step, const __grid_constant__ DownPlan plan) {
  extern __shared__ __align__(128) uint8_t shared[];
  const ExpertTable table(shared, step, plan.stream);
  table.clear();
  fetch_pair_weights(step, plan.stream, shared);
  const int groups = table.build();

  const DownSchedule schedule(step, plan, table, groups, shared);
  Pipeline<Codec, DownSchedule> pipeline(schedule, plan.stream, table, shared);
  pipeline.fill();
  wait_for_earlier_kernels();
  release_next_kernel();
  pipeline.start();
  for (int tile = 0; schedule.owns(tile); tile += plan.round_tiles.divisor) {
    if (tile > 0) __syncthreads();
    const int end_row = schedule.row_of(tile + plan.round_tiles.divisor);
    while (pipeline.current().exists() && pipeline.current().row < end_row) pipeline.finish_run();
    __syncthreads();
    schedule.combine_round(tile);
  }
}

}  // namespace

void launch_tile_down(Launcher& launcher, const ExpertsStep& step, const DownPlan& plan) {
  with_codec(step.experts.format, [&]<class Codec>(Codec) {
    launcher.launch(tile_down<Codec>, {dim3(plan.stream.blocks), plan.stream.warps, plan.stream.shared.bytes}, step,
                    plan);
  });
}

}  // namespace wd::cuda
