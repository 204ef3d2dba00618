// The tile kernels for a few tokens, where the time is mostly start-up. There is no expert table, queue or ring: each
// warp reads the ids, asks for its two stages at once, and multiplies them as they arrive.
//
//   gate/up: a block owns 8 neurons of one pair, and of up to three later pairs that chose the same expert.
//   down:    a block owns 16 outputs of one token.
//
// The stages' sums are added in the same order as in the streaming kernels, so the bits are the same.
#include "cuda/experts/tile/epilogue.cuh"
#include "cuda/experts/tile/exceptions.cuh"
#include "cuda/experts/tile/launch.h"
#include "cuda/experts/tile/stage.cuh"
#include "format/formats.h"

namespace wd::cuda {
namespace {

// The pairs that a gate/up block serves, as bits from its own pair on. None if an earlier block serves that one.
class Companions {
 public:
  __device__ __forceinline__ Companions(const ExpertsStep& step, const DirectPlan& plan, int pair) {
    const auto expert_of = [&](int other) {
      return other < step.pairs() ? step.expert_of(plan.grid.top_k.divide(other), plan.grid.top_k.remainder(other))
                                  : -1;
    };
    if (plan.group_pairs == 1) {
      expert_ = expert_of(pair);
      return;
    }
    const int place = pair % kDirectWindow;
    const int low = expert_of(pair - place + lane_index());
    const int high = expert_of(pair - place + kWarpSize + lane_index());
    expert_ = __shfl_sync(kAllLanes, place < kWarpSize ? low : high, place);
    const uint64_t peers =
        __ballot_sync(kAllLanes, low == expert_) | uint64_t{__ballot_sync(kAllLanes, high == expert_)} << kWarpSize;
    bits_ = peers >> place;
    if ((__popcll(peers) - __popcll(bits_)) % kDirectPairs != 0) expert_ = -1;
  }

  __device__ int expert() const { return expert_; }  // negative if there is nothing to do

  // How far after the block's own pair that of these eight lanes comes, or -1.
  __device__ __forceinline__ int my_distance() const {
    uint64_t rest = bits_;
#pragma unroll
    for (int i = 1; i < kDirectPairs; ++i) rest &= rest - (lane_index() / 8 >= i);
    return __ffsll(rest) - 1;
  }

 private:
  int expert_;
  uint64_t bits_ = 1;
};

// A warp's stages. With so few pairs, the mma's columns are free to hold the inputs of different stages: quad 2p + s
// has stage s of pair p.
template <class Codec>
class WarpStages {
 public:
  // `index` counts the block's stages, and `stage` those of the tile.
  __device__ WarpStages(const DirectPlan& plan, const Matrix& low, const Matrix& high, uint8_t* shared, int index,
                        int stage)
      : plan_(plan),
        low_(low),
        high_(high),
        exceptions_(low, high),
        buffers_(__cvta_generic_to_shared(shared) + plan.buffers + index * kStageBytes),
        slots_(reinterpret_cast<Slot*>(shared + DirectPlan::kSlots) + index),
        column_(plan.grid.column_of(stage)),
        count_(min(kDirectStages, plan.grid.stages - stage)) {}

  // Each eight lanes pass the row of their pair, if they have one.
  __device__ __forceinline__ void load_inputs(const uint16_t* row, bool has_pair, int columns) {
    const int stage = lane_index() / 4 % kDirectStages;
    if (has_pair && stage < count_)
      inputs_.template load<1>(0, row + inputs_.lane_column(), column_ + stage * Shape::kColumns, columns);
    __syncwarp();
  }

  template <bool OneMatrix>
  __device__ __forceinline__ void request(const Tile& tile) {
    exceptions_.request(tile);
    StageSource<Codec, OneMatrix> source(low_, high_);
    source.aim(tile);
    source.copy(buffers_, column_, plan_.grid.wide);
    commit_copies();
    source.load_scales(stored_[0], column_);
    source.load_scales(stored_[1], column_ + Shape::kColumns);
    if (count_ > 1) source.copy(buffers_ + kStageBytes, column_ + Shape::kColumns, plan_.grid.wide);
    commit_copies();
  }

  template <class Callback>
  __device__ __forceinline__ void multiply(wd_dtype scale_dtype, const Callback& on_first_arrival) {
    exceptions_.receive();
#pragma unroll 1
    for (int stage = 0; stage < count_; ++stage) {
      wait_for_copies<1>();
      commit_copies();
      __syncwarp();
      if (stage == 0) on_first_arrival();
      float sums[1][4] = {};
      multiply_steps<Codec, 0>(sums, buffers_ + stage * kStageBytes + reading_place<Codec>(), {stored_[0], scale_dtype},
                               inputs_);
      exceptions_.add_to(sums[0], inputs_, column_ + stage * Shape::kColumns);
      if (lane_index() % 4 < plan_.group_pairs) {
        slots_[lane_index() % 4 * plan_.grid.stages + stage][lane_index() / 4] =
            stage == 0 ? float2{sums[0][0], sums[0][2]} : float2{sums[0][1], sums[0][3]};
      }
      stored_[0] = stored_[1];
    }
  }

 private:
  using Shape = StageShape<Codec>;
  static constexpr int kStageBytes = 2 * Shape::kHalfBytes;
  static_assert(kDirectStages == 2);

  const DirectPlan& plan_;
  const Matrix& low_;
  const Matrix& high_;
  TileExceptions<Codec> exceptions_;
  uint32_t buffers_;
  Slot* slots_;
  int column_;
  int count_;
  StoredScales<Codec> stored_[kDirectStages]{};
  StageInputs<Codec> inputs_;
};

template <class Codec>
__global__ void __launch_bounds__(kMaxDirectWarps* kWarpSize, 1)
    direct_gate_up(const __grid_constant__ ExpertsStep step, const __grid_constant__ DirectPlan plan) {
  extern __shared__ __align__(kStageAlignment) uint8_t shared[];
  const Experts& experts = step.experts;
  const int stage = threadIdx.x / kWarpSize * kDirectStages;
  WarpStages<Codec> stages(plan, experts.gate, experts.up, shared, stage, stage);
  wait_for_earlier_kernels();
  release_next_kernel();
  const Companions companions(step, plan, blockIdx.x);
  const int expert = companions.expert();
  if (expert < 0) return;

  const Tile tile = gate_up_tile(experts, expert, blockIdx.y * plan.tile_rows);
  const int distance = companions.my_distance();
  const int pair = blockIdx.x + distance;
  stages.load_inputs(step.x.row<uint16_t>(uint32_t(plan.grid.top_k.divide(pair))), distance >= 0, experts.hidden);
  stages.template request<false>(tile);
  if (!plan.grid.plain && stage == 0) {
    prefetch_extras(experts.gate, expert, tile.first_rows[0]);
    prefetch_extras(experts.up, expert, tile.first_rows[0]);
  }
  // The last blocks ask for some of the down weights, so that memory stays busy between the two kernels.
  stages.multiply(scale_dtype_of<Codec>(experts.up), [&] {
    const int from_last = (gridDim.y - blockIdx.y) * gridDim.x - 1 - blockIdx.x;
    if (threadIdx.x != 0 || from_last >= plan.prefetch_blocks) return;
    prefetch_to_l2(offset_by(experts.down.weights.at(expert, 0), from_last, plan.prefetch_spacing),
                   plan.prefetch_bytes);
  });
  __syncthreads();
  if (threadIdx.x >= kWarpSize || distance < 0) return;
  const Slot* slots = reinterpret_cast<Slot*>(shared + DirectPlan::kSlots) + lane_index() / 8 * plan.grid.stages;
  store_neurons(step, plan.grid, tile, pair, slots, plan.grid.stages, 1);
}

template <class Codec>
__global__ void __launch_bounds__(direct_down_warps(Codec::Element::kBits, Codec::kSpan) * kWarpSize, 1)
    direct_down(const __grid_constant__ ExpertsStep step, const __grid_constant__ DirectPlan plan) {
  extern __shared__ __align__(kStageAlignment) uint8_t shared[];
  auto* experts = reinterpret_cast<int16_t*>(shared + DirectPlan::kExperts);
  auto* weights = reinterpret_cast<float*>(shared + DirectPlan::kWeights);
  const Matrix& down = step.experts.down;
  const int token = blockIdx.x;
  const int row = blockIdx.y * kTileRows;
  const int rows = min(kTileRows, down.rows - row);
  const int slot = plan.grid.top_k.remainder(warp_index());
  const int stage = plan.grid.top_k.divide(warp_index()) * kDirectStages;
  WarpStages<Codec> stages(plan, down, down, shared, slot * plan.grid.stages + stage, stage);

  const int expert = step.expert_of(token, slot);
  if (expert >= 0) stages.template request<true>({expert, {row, row + 8}, rows});
  if (expert >= 0 && !plan.grid.plain && stage == 0) prefetch_extras(down, expert, row);
  if (stage == 0 && lane_index() == 0) experts[slot] = expert, weights[slot] = step.output_weight(token, slot);
  wait_for_earlier_kernels();
  release_next_kernel();
  if (expert >= 0) {
    stages.load_inputs(step.neurons.row<uint16_t>(token * step.top_k + slot), lane_index() < 8, down.columns);
    stages.multiply(scale_dtype_of<Codec>(down), [] {});
  }
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  const TokenSums sums{experts, weights, reinterpret_cast<Slot*>(shared + DirectPlan::kSlots), plan.grid.stages,
                       plan.segment_stages};
  store_outputs(step, plan.grid, sums, token, row, rows);
}

}  // namespace

void launch_gate_up(Launcher& launcher, const ExpertsStep& step, const DirectPlan& plan) {
  with_codec(step.experts.format, [&]<class Codec>(Codec) {
    launcher.launch(direct_gate_up<Codec>, {dim3(step.pairs(), plan.tiles), plan.warps, plan.shared_bytes, true}, step,
                    plan);
  });
}

void launch_down(Launcher& launcher, const ExpertsStep& step, const DirectPlan& plan) {
  with_codec(step.experts.format, [&]<class Codec>(Codec) {
    launcher.launch(direct_down<Codec>, {dim3(step.tokens, plan.tiles), plan.warps, plan.shared_bytes, true}, step,
                    plan);
  });
}

}  // namespace wd::cuda
