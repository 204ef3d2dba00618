// The main loop: a warp's 16 rows of a tile, times the inputs of up to N pairs. Every sum runs through the columns in
// order, whatever N is, so a pair's bits depend on nothing else in its group.
//
// A warpgroup widens and multiplies by turns, and the other two keep the tensor cores busy meanwhile. No wgmma runs on
// from one turn into the next, since ptxas would then keep its registers for the whole kernel.
#pragma once

#include "cuda/experts/grouped/weights.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace wd::cuda {

// sums = (Add ? sums : 0) + weights * inputs, from step First of a turn on. There are four sums for each eight pairs.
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
__device__ __forceinline__ void multiply_turn(float (&sums)[N / 2], WarpWeights<Codec>& rows, uint32_t inputs,
                                              int column) {
  constexpr int kSteps = loop_of<Codec>().turn_columns(N) / kGroupedStepColumns;
  const auto codes = rows.template fetch<kSteps>(column);
  const auto run = [&]<int First, int Count, bool Add>(float (&into)[N / 2]) {
    Bf16Pairs weights[Count][2];
    rows.template widen<First>(weights, codes, column);
    multiply<N, Add, First>(into, weights, inputs);
  };
  if constexpr (!loop_of<Codec>().scales_sums) {
    run.template operator()<0, kSteps, true>(sums);
  } else {
    float span_sums[N / 2];
    const auto add_span = [&](int step) {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) sums[i] = fmaf(span_sums[i], codes.scales[step][i / 2 % 2], sums[i]);
    };
    if constexpr (kSteps == 2) {
      run.template operator()<0, 1, false>(span_sums), add_span(0);
      run.template operator()<1, 1, false>(span_sums), add_span(1);
    } else if constexpr (N <= 64) {
      run.template operator()<0, 4, false>(span_sums), add_span(0);
    } else {
      // There are no registers for all four steps' weights.
      run.template operator()<0, 2, false>(span_sums);
      run.template operator()<2, 2, true>(span_sums), add_span(0);
    }
  }
}

// Takes a tile from the rings. Leaves the first N / 2 of `results`, and the rows' biases where those are not in them.
template <class Codec, int N, int Sums>
__device__ __forceinline__ void multiply_tile(float (&results)[Sums], float (&late_biases)[2],
                                              const GroupedLaunch& launch, BufferRing& boxes, BufferRing& stages,
                                              int expert, int tile) {
  constexpr int kTurn = loop_of<Codec>().turn_columns(N);
  const GroupedPhase& phase = launch.phase;
  RowExtras extras[2];
  WarpWeights<Codec> rows(phase, boxes, expert, tile, extras);
  float sums[N / 2] = {};
  int column = 0;
#pragma unroll 1
  do {
    const int end = min(column + loop_of<Codec>().input_stage_columns(N), phase.columns);
    uint32_t inputs = smem_address(phase.inputs_offset + stages.buffer() * loop_of<Codec>().input_stage_bytes());
    stages.wait_until_full();
    fence_async_proxy_shared();  // cp.async wrote the inputs, and wgmma reads them
#pragma unroll 1
    do {
      multiply_turn<Codec, N>(sums, rows, inputs, column);
      inputs += 2 * kTurn * N;
    } while ((column += kTurn) < end);
    stages.pass_as_free();
  } while (column < phase.columns);

  for (int which = 0; which < 2; ++which) {
    late_biases[which] = launch.weighs_inputs ? extras[which].bias : 0;
    if (launch.weighs_inputs) extras[which].bias = 0;
  }
  // ptxas would keep unset results alive through the loop.
#pragma unroll
  for (int i = 0; i < Sums; ++i)
    results[i] = i < N / 2 ? fmaf(sums[i % (N / 2)], extras[i / 2 % 2].factor, extras[i / 2 % 2].bias) : 0;
}

}  // namespace wd::cuda
