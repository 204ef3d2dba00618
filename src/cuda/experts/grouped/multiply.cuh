// The main loop: a warp's 16 rows of a tile, times the inputs of up to N pairs. Every sum runs through the columns in
// order, whatever N is, so a pair's bits depend on nothing else in its group.
#pragma once

#include "cuda/experts/grouped/weights.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace wd::cuda {

// The tensor cores' part. The sums have mma()'s layout, with four for each eight pairs.
template <int N>
struct TensorCores {
  static __device__ int offset_of(int step) { return step / 2 * N * 128; }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // `inputs` is where the turn's start.
  template <bool Add, int FirstStep, int Steps, int Sums>
  static __device__ __forceinline__ void start(float (&sums)[Sums], Bf16Pairs (&weights)[Steps][2], uint32_t inputs) {
    // Keeps the widening above the fence.
#pragma unroll
    for (int i = 0; i < 8 * Steps; ++i) asm volatile("" : "+r"(weights[i / 8][i / 4 % 2].pair[i % 4]));
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      const auto& [low, high] = weights[step];
      const uint64_t b = swizzled_descriptor(inputs) + (offset_of(FirstStep + step) + (FirstStep + step) % 2 * 64) / 16;
      if (step == 0) {
        wgmma<N, Add>(sums, low.pair[0], high.pair[0], low.pair[1], high.pair[1], b);
      } else {
        wgmma<N, true>(sums, low.pair[0], high.pair[0], low.pair[1], high.pair[1], b);
      }
      wgmma<N, true>(sums, low.pair[2], high.pair[2], low.pair[3], high.pair[3], b + 2);
    }
    wgmma_commit();
  }

  static __device__ __forceinline__ void finish_all_but_last() { wgmma_wait<1>(); }

  template <int Sums>
  static __device__ __forceinline__ void finish(float (&sums)[Sums]) {
    wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < N / 2; ++i) asm volatile("" : "+f"(sums[i]));
  }
#else
  template <bool Add, int FirstStep, int Steps, int Sums>
  static __device__ __forceinline__ void start(float (&sums)[Sums], Bf16Pairs (&weights)[Steps][2], uint32_t inputs) {
#pragma unroll
    for (int i = 0; i < Steps * N / 8; ++i) {
      const int step = FirstStep + i / (N / 8);
      const int first = i % (N / 8) * 8;
      const int row = lane_index() % 8;
      uint32_t x[4];
      load_matrices(x, inputs + offset_of(step) + (first + row) * 128 + ((step % 2 * 4 + lane_index() / 8) ^ row) * 16);
      const auto& [low, high] = weights[step - FirstStep];
      float four[4];
      for (int j = 0; j < 4; ++j) four[j] = Add || step != FirstStep ? sums[first / 2 + j] : 0;
      mma(four, low.pair[0], high.pair[0], low.pair[1], high.pair[1], x[0], x[1]);
      mma(four, low.pair[2], high.pair[2], low.pair[3], high.pair[3], x[2], x[3]);
      for (int j = 0; j < 4; ++j) sums[first / 2 + j] = four[j];
    }
  }

  static __device__ __forceinline__ void finish_all_but_last() {}
  template <int Sums>
  static __device__ __forceinline__ void finish(float (& /*sums*/)[Sums]) {}
#endif
};

// Each half of a turn is widened while the other is multiplied. No wgmma runs on from one turn into the next, since
// ptxas would then keep its registers for the whole kernel.
template <class Codec, int N>
__device__ __forceinline__ void multiply_stage(float (&sums)[N / 2], WarpWeights<Codec>& rows, uint32_t inputs,
                                               int column, int end) {
  using Cores = TensorCores<N>;
  constexpr int kTurn = GroupedFormat::of<Codec>().turn_columns(N);
  constexpr int kSteps = kTurn / 2 / kGroupedStepColumns;
  constexpr bool kScalesSums = GroupedFormat::of<Codec>().scales_sums;
  constexpr bool kScalesHalves = kScalesSums && Codec::kSpan < kTurn;
  Bf16Pairs first[kSteps][2];
  fence_async_proxy_shared();  // cp.async wrote the inputs, and wgmma reads them
  rows.widen(first, rows.template fetch<kSteps>(column), column);
#pragma unroll 1
  do {
    float span_sums[N / 2];
    auto& into = kScalesSums ? span_sums : sums;
    const auto finish = [&](int span_column) {
      float scales[2];
      if constexpr (kScalesSums) rows.read_scales(scales, span_column);
      Cores::finish(into);
#pragma unroll
      for (int i = 0; i < N / 2 && kScalesSums; ++i) sums[i] = fmaf(span_sums[i], scales[i / 2 % 2], sums[i]);
    };
    auto codes = rows.template fetch<kSteps>(column + kTurn / 2);
    Cores::template start<!kScalesSums, 0>(into, first, inputs);
    Bf16Pairs second[kSteps][2];
    rows.widen(second, codes, column + kTurn / 2);
    const bool goes_on = column + kTurn < end;
    if (goes_on) codes = rows.template fetch<kSteps>(column + kTurn);
    if constexpr (kScalesHalves) finish(column);
    Cores::template start<!kScalesHalves, kSteps>(into, second, inputs);
    Cores::finish_all_but_last();
    if (goes_on) rows.widen(first, codes, column + kTurn);
    finish(column + kTurn / 2);
    inputs += 2 * kTurn * N;
  } while ((column += kTurn) < end);
}

// Takes a tile's stages from the ring, and leaves their sums in the first N / 2 of `results`.
template <class Codec, int N, int Sums>
__device__ __forceinline__ void multiply_tile(float (&results)[Sums], RowExtras (&extras)[2],
                                              const GroupedLaunch& launch, BufferRing& stages, int expert, int tile) {
  const GroupedPhase& phase = launch.phase;
  const GroupedStage& stage = phase.stages[group_width_index(N)];
  WarpWeights<Codec> rows(phase, stage, expert, tile);

  stages.wait_until_full();
  rows.read_extras(stages.buffer() * launch.stage_bytes, extras);
  float sums[N / 2] = {};
  int column = 0;
#pragma unroll 1
  do {
    const uint32_t base = stages.buffer() * launch.stage_bytes;
    const int end = min(column + stage.columns, phase.columns);
    rows.enter_stage(base, column);
    stages.wait_until_full();
    multiply_stage<Codec, N>(sums, rows, smem_address(base), column, end);
    stages.mark_free();
    stages.advance();
  } while ((column += stage.columns) < phase.columns);
  // ptxas would keep unset results alive through the loop, and then have no registers to overlap wgmma with.
#pragma unroll
  for (int i = 0; i < Sums; ++i) results[i] = i < N / 2 ? __fmul_rn(sums[i % (N / 2)], extras[i / 2 % 2].factor) : 0;
}

}  // namespace wd::cuda
