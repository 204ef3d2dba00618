// The main loop: a warp's 16 rows of a tile, times the inputs of up to N pairs. Every sum runs through the columns in
// order, whatever N is, so a pair's bits depend on nothing else in its group.
//
// A warpgroup widens a run of columns and then multiplies it, and the others keep the tensor cores busy meanwhile. No
// wgmma goes on from one run into the next, since ptxas would then keep its registers for the whole kernel.
#pragma once

#include "cuda/experts/grouped/weights.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace wd::cuda {

// sums = (Add ? sums : 0) + weights * inputs, from step First of the inputs on. There are four sums for each eight
// pairs.
template <int N, bool Add, int First, int Steps>
__device__ __forceinline__ void multiply(float (&sums)[N / 2], Bf16Pairs (&weights)[Steps][2], uint32_t inputs) {
  const auto slab_of = [](int step) { return (First + step) / 2 * N * kSwizzleBytes; };
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // The empty statements keep the widening above the fence, and the sums' readers below the wait.
#pragma unroll
  for (int i = 0; i < 8 * Steps; ++i) asm volatile("" : "+r"(weights[i / 8][i / 4 % 2].pair[i % 4]));
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    const auto& [low, high] = weights[step];
    const uint64_t b = swizzled_descriptor(inputs) + (slab_of(step) + (First + step) % 2 * 64) / 16;
    if (step == 0) {
      wgmma<N, Add>(sums, low.pair[0], high.pair[0], low.pair[1], high.pair[1], b);
    } else {
      wgmma<N, true>(sums, low.pair[0], high.pair[0], low.pair[1], high.pair[1], b);
    }
    wgmma<N, true>(sums, low.pair[2], high.pair[2], low.pair[3], high.pair[3], b + 2);
  }
  wgmma_finish();
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum));
#else
  const int row = lane_index() % 8;
#pragma unroll
  for (int i = 0; i < Steps * N / 8; ++i) {
    const int step = i / (N / 8);
    const int first = i % (N / 8) * 8;
    uint32_t x[4];
    load_matrices(x, inputs + slab_of(step) + (first + row) * kSwizzleBytes +
                         (((First + step) % 2 * 4 + lane_index() / 8) ^ row) * 16);
    const auto& [low, high] = weights[step];
    float four[4];
    for (int j = 0; j < 4; ++j) four[j] = Add || step != 0 ? sums[first / 2 + j] : 0;
    mma(four, low.pair[0], high.pair[0], low.pair[1], high.pair[1], x[0], x[1]);
    mma(four, low.pair[2], high.pair[2], low.pair[3], high.pair[3], x[2], x[3]);
    for (int j = 0; j < 4; ++j) sums[first / 2 + j] = four[j];
  }
#endif
}

template <class Codec, int N>
class TileLoop {
 public:
  __device__ TileLoop(const GroupedLayout& layout, WarpWeights<Codec>& rows, BufferRing& stages)
      : layout_(layout), rows_(rows), stages_(stages) {}

  // Takes a tile from the rings, and leaves its sums in the first N / 2 of `results`.
  template <int Sums>
  __device__ __forceinline__ void run(float (&results)[Sums], int columns) {
    int column = 0;
#pragma unroll 1
    do {
      const int end = min(column + kStageColumns, columns);
      open_stage();
#pragma unroll 1
      do {
        take_turn(column);
        inputs_ += 2 * kTurnColumns * N;
      } while ((column += kTurnColumns) < end && kTurnColumns < kStageColumns);
      stages_.pass_as_free();
    } while (column < columns);
    // ptxas would keep unset results alive through the loop.
#pragma unroll
    for (int i = 0; i < Sums; ++i) results[i] = i < N / 2 ? sums_[i % (N / 2)] : 0;
  }

 private:
  static constexpr int kTurnColumns = loop_of<Codec>().turn_columns(N);
  static constexpr int kStageColumns = loop_of<Codec>().input_stage_columns(N);
  static constexpr int kTurnSteps = kTurnColumns / kGroupedStepColumns;
  static constexpr int kStageSteps = kStageColumns / kGroupedStepColumns;
  static constexpr bool kSumsApart = loop_of<Codec>().sums_apart();
  static constexpr int kRunSteps = kSumsApart ? 1 : loop_of<Codec>().run_columns(N) / kGroupedStepColumns;
  using Codes = typename WarpWeights<Codec>::template Codes<kTurnSteps>;

  __device__ __forceinline__ void open_stage() {
    inputs_ = smem_address(layout_.inputs_offset + stages_.buffer() * loop_of<Codec>().input_stage_bytes());
    stages_.wait_until_full();
    fence_async_proxy_shared();  // cp.async wrote the inputs, and wgmma reads them
  }

  __device__ __forceinline__ void take_turn(int column) {
    const Codes codes = rows_.template fetch<kTurnSteps>(column);
    if (loop_of<Codec>().changes_unit() && (kTurnColumns == 128 || column % 128 == 0)) {
      float ratios[2];
      rows_.change_units(codes.scales[0], ratios);
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        sums_[i] *= ratios[i / 2 % 2];
        asm volatile("" : "+f"(sums_[i]));
      }
    }
    float span_sums[N / 2];
    take_runs<0>(codes, column, span_sums);
    rows_.template release<kTurnSteps>(column);
  }

  template <int First>
  __device__ __forceinline__ void take_runs(const Codes& codes, int column, float (&span_sums)[N / 2]) {
    if constexpr (First == kStageSteps) stages_.pass_as_free(), open_stage();
    Bf16Pairs weights[kRunSteps][2];
    rows_.template widen<First>(weights, codes, column);
    if constexpr (kSumsApart) {
      multiply<N, false, First>(span_sums, weights, inputs_);
#pragma unroll
      for (int i = 0; i < N / 2; ++i) sums_[i] = fmaf(span_sums[i], codes.scales[First][i / 2 % 2], sums_[i]);
    } else {
      multiply<N, true, First % kStageSteps>(sums_, weights, inputs_);
    }
    if constexpr (First + kRunSteps < kTurnSteps) take_runs<First + kRunSteps>(codes, column, span_sums);
  }

  const GroupedLayout& layout_;
  WarpWeights<Codec>& rows_;
  BufferRing& stages_;
  uint32_t inputs_;
  float sums_[N / 2] = {};
};

// For a warpgroup that has no rows in the tile.
template <class Codec>
__device__ __forceinline__ void pass_tile(const GroupedPhase& phase, BufferRing& boxes, BufferRing& stages, int width) {
  const int turn = loop_of<Codec>().turn_columns(width);
  const int stage_columns = loop_of<Codec>().input_stage_columns(width);
  int box = 0;
#pragma unroll 1
  for (int column = 0; column < ((phase.columns + turn - 1) & -turn); column += stage_columns) {
    stages.wait_until_full(), stages.pass_as_free();
    const int end_byte = (column + stage_columns) / 8 * Codec::Element::kBits;
#pragma unroll 1
    for (; box < phase.boxes && box * kSwizzleBytes < end_byte; ++box) boxes.wait_until_full(), boxes.pass_as_free();
  }
}

}  // namespace wd::cuda
