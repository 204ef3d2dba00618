// y[token, d] = sum over slots of weight * (down[e, d] . neurons[pair] + bias[e, d])
//
// A block owns a few tiles, each up to 16 outputs of every token. Its warps take parts of the groups from a queue, and
// leave each pair's sums in a slot of its own. Each token's slots are then added in a fixed order, so there are no
// floating-point atomics, and a token's bits do not depend on the batch.
//
// A group's down weights are read once. They depend only on the ids, so the first are on their way before the gate/up
// kernel has finished.
#include "cuda/experts/tile/launch.h"
#include "cuda/experts/tile/pipeline.cuh"
#include "format/formats.h"

namespace wd::cuda {
namespace {

// The last warps do this, while the first builds the table. The ids come in the same trip to memory.
__device__ __forceinline__ void fetch_pair_weights(const ExpertsStep& step, const StreamPlan& plan, uint8_t* shared) {
  float* weights = reinterpret_cast<float*>(shared + plan.shared.pair_weights);
  if (step.ids.data != nullptr && threadIdx.x < step.tokens) prefetch_line(step.ids.row<uint8_t>(threadIdx.x));
#pragma unroll 1
  for (int pair = blockDim.x - 1 - threadIdx.x; pair < step.pairs(); pair += blockDim.x) {
    weights[pair] = step.output_weight(plan.top_k.divide(pair), plan.top_k.remainder(pair));
  }
}

class DownSchedule {
 public:
  static constexpr bool kOneMatrix = true;
  const int warp = warp_index();

  __device__ DownSchedule(const ExpertsStep& step, const DownPlan& plan, const ExpertTable& table, uint8_t* shared)
      : step_(step), plan_(plan), table_(table), shared_(shared) {}

  __device__ const Matrix& low() const { return step_.experts.down; }
  __device__ const Matrix& high() const { return step_.experts.down; }

  __device__ int row_of(int tile) const { return (blockIdx.x * plan_.block_tiles + tile) * plan_.tile_rows; }
  __device__ bool owns(int tile) const { return tile < plan_.block_tiles && row_of(tile) < low().rows; }

  // The queue holds the parts of all the block's tiles, so a warp runs ahead into the next round.
  __device__ Run run_at(int position) const {
    const int item = plan_.parts.divide(position);
    const int part = plan_.parts.remainder(position);
    const int tile = table_.by_groups().divide(item);
    if (table_.groups() == 0 || !owns(tile)) return {};
    const int stage = part * plan_.part_stages;
    return Run::of(table_.group(item - tile * table_.groups()), row_of(tile), first_slot(tile) + part,
                   plan_.stream.column_of(stage),
                   plan_.stream.column_of(min(stage + plan_.part_stages, plan_.stream.stages)));
  }

  __device__ Tile tile_of(const Run& run) const {
    return {run.group.expert(), {run.row(), run.row() + 8}, rows_from(run.row())};
  }
  __device__ const uint16_t* inputs(int pair) const { return step_.neurons.row<uint16_t>(uint32_t(pair)); }
  __device__ Slot& slot(const Run& run, int index) const {
    return slots()[run.slots() + table_.member(run.group, index) * plan_.parts.divisor];
  }

  __device__ void starting(const Run& run) const {
    if (!plan_.stream.plain && run.exists() && run.column <= 0) prefetch_extras(low(), run.group.expert(), run.row());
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

  __device__ __forceinline__ void combine(int tile, int token) const {
    const int pair = token * step_.top_k;
    const TokenSums sums{.experts = table_.pair_experts() + pair,
                         .weights = reinterpret_cast<const float*>(shared_ + plan_.stream.shared.pair_weights) + pair,
                         .parts = slots() + first_slot(tile) + pair * plan_.parts.divisor,
                         .part_count = plan_.parts.divisor,
                         .segment_parts = plan_.segment_parts};
    store_outputs(step_, plan_.stream, sums, token, row_of(tile), rows_from(row_of(tile)));
  }

  const ExpertsStep& step_;
  const DownPlan& plan_;
  const ExpertTable& table_;
  uint8_t* shared_;  // its slots are [tile of the round][pair][part]
};

template <class Codec>
__global__ void __launch_bounds__(kMaxTileWarps* kWarpSize, 1)
    tile_down(const __grid_constant__ ExpertsStep step, const __grid_constant__ DownPlan plan) {
  extern __shared__ __align__(kStageAlignment) uint8_t shared[];
  const ExpertTable table(shared, step, plan.stream);
  table.clear();
  fetch_pair_weights(step, plan.stream, shared);
  NoPrefetch l2_prefetch;  // the gate/up kernel has seen to that
  table.build(l2_prefetch, [](int) {});

  const DownSchedule schedule(step, plan, table, shared);
  Pipeline<Codec, DownSchedule> pipeline(schedule, plan.stream, table, shared);
  pipeline.fill();
  wait_for_earlier_kernels();
  release_next_kernel();
  pipeline.start();
  for (int tile = 0; schedule.owns(tile); tile += plan.round_tiles.divisor) {
    if (tile > 0) __syncthreads();
    const int end_row = schedule.row_of(tile + plan.round_tiles.divisor);
    while (pipeline.current().exists() && pipeline.current().row() < end_row) pipeline.finish_run();
    __syncthreads();
    schedule.combine_round(tile);
  }
}

}  // namespace

void launch_down(Launcher& launcher, const ExpertsStep& step, const DownPlan& plan) {
  with_codec(step.experts.format, [&]<class Codec>(Codec) {
    launcher.launch(tile_down<Codec>, {dim3(plan.stream.blocks), plan.stream.warps, plan.stream.shared.bytes}, step,
                    plan);
  });
}

}  // namespace wd::cuda
