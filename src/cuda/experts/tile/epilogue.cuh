// From the stages' sums to neurons and outputs. All tile kernels end here, which keeps their bits the same.
#pragma once

#include "cuda/experts/tile/stage_source.cuh"

namespace wd::cuda {

// One pair's sums for a tile: (row q, row q + 8) for each q.
using Slot = float2[8];

// Brings in what an epilogue will read.
__device__ __forceinline__ void prefetch_extras(const Matrix& matrix, int expert, int row) {
  if (matrix.bias.data != nullptr) prefetch_line(matrix.bias.at(expert, row));
  if (matrix.global_scales.data != nullptr) prefetch_line(matrix.global_scales.at(expert, 0));
}

// 8 gate rows over the same 8 up rows. Without a gate, both matrices are the up matrix and a tile is 16 of its rows;
// where only 8 are left, it reads them twice.
__device__ __forceinline__ Tile gate_up_tile(const Experts& experts, int expert, int row) {
  const int high_row = experts.activation.gated() ? row : min(row + 8, experts.intermediate - 8);
  return {expert, {row, high_row}, kTileRows};
}

// Eight lanes add up a pair's `count` slots, which are `stride` apart, and store its neurons.
__device__ __forceinline__ void store_neurons(const ExpertsStep& step, const StageGrid& grid, const Tile& tile,
                                              int pair, const Slot* slots, int count, int stride) {
  float2 sum{};
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const float2 value = slots[i * stride][lane_index() % 8];
    sum = {sum.x + value.x, sum.y + value.y};
  }
  const Experts& experts = step.experts;
  const int low = tile.first_rows[0] + lane_index() % 8;
  const int high = tile.first_rows[1] + lane_index() % 8;
  if (!grid.plain) {
    const float weight = step.input_weight(grid.top_k.divide(pair), grid.top_k.remainder(pair));
    sum = {experts.gate.finish(tile.expert, low, sum.x, weight), experts.up.finish(tile.expert, high, sum.y, weight)};
  }
  uint16_t* neurons = step.neurons.row<uint16_t>(pair);
  neurons[high] = float_to_bf16(experts.activation(sum.x, sum.y));
  if (high != low) neurons[low] = float_to_bf16(experts.activation(0.0F, sum.x));
}

// One token's share of a tile of the down projection. The arrays are indexed by the token's slot.
struct TokenSums {
  const int16_t* experts;  // negative for a slot to skip
  const float* weights;
  const Slot* parts;  // [slot][part]
  int part_count;
  int segment_parts;

  // A quarter of one slot: parts add up to segments, and segments to the whole.
  __device__ __forceinline__ float4 quarter(int slot) const {
    const auto add = [](float4 a, float4 b) { return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; };
    float4 sum{};
    float4 segment{};
#pragma unroll 1
    for (int part = 0, end = segment_parts; part < part_count; ++part) {
      segment = add(segment, reinterpret_cast<const float4*>(parts[slot * part_count + part])[lane_index() % 4]);
      if (part + 1 != end) continue;
      sum = add(sum, segment);
      segment = {};
      end += segment_parts;
    }
    return add(sum, segment);
  }
};

// Sums over the lanes that share lane % 4. Each lane ends with one of the four sums: number lane / 8.
__device__ __forceinline__ float sum_over_eight_lanes(const float (&values)[4]) {
  const auto trade = [](float low, float high, int distance) {
    const bool keeps_high = (lane_index() & distance) != 0;
    return (keeps_high ? high : low) + __shfl_xor_sync(kAllLanes, keeps_high ? low : high, distance);
  };
  const float half = trade(trade(values[0], values[2], 16), trade(values[1], values[3], 16), 8);
  return half + __shfl_xor_sync(kAllLanes, half, 4);
}

// A warp weighs and adds a token's slots, quad j taking slots j, j + 8 and so on, and stores `rows` outputs.
__device__ __forceinline__ void store_outputs(const ExpertsStep& step, const StageGrid& grid, const TokenSums& from,
                                              int token, int first_row, int rows) {
  const auto row_of = [](int value) { return lane_index() % 4 * 2 + value / 2 + value % 2 * 8; };
  float sums[4] = {};
#pragma unroll 1
  for (int slot = lane_index() / 4; slot < step.top_k; slot += 8) {
    const int expert = from.experts[slot];
    if (expert < 0) continue;
    const float4 dots = from.quarter(slot);
    float values[4] = {dots.x, dots.y, dots.z, dots.w};
    if (!grid.plain) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] = step.experts.down.finish(expert, first_row + min(row_of(i), rows - 1), values[i], 1);
    }
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(from.weights[slot], values[i], sums[i]);
  }
  const float sum = sum_over_eight_lanes(sums);
  const int row = row_of(lane_index() / 8);
  if ((lane_index() & 4) == 0 && row < rows) step.store_output(token, first_row + row, sum);
}

}  // namespace wd::cuda
