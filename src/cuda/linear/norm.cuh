// The residual sum and RMSNorm, as the projection's prologue and the norm's own kernel both do them.
#pragma once

#include "cuda/linear/plan.h"
#include "cuda/ptx/portable.cuh"
#include "format/quantize_octet.h"
#include "format/widen.h"

namespace wd::cuda {

__device__ __forceinline__ int norm_runs(const Input& input) { return ceil_div<unsigned>(input.width, kNormColumns); }

// The gain is cold, and would otherwise be asked for only after the wait. A prefetch is right even while it is written.
__device__ __forceinline__ void prefetch_gain(const Input& input) {
  constexpr int kLineColumns = 64;
  if (input.gain.data == nullptr) return;
#pragma unroll 1
  for (int column = threadIdx.x * kLineColumns; column < input.width; column += blockDim.x * kLineColumns) {
    prefetch_line(input.gain.row<uint16_t>(0) + column);
  }
}

// A warp takes kNormColumns of one token. Returns the lane's gained sums, which are zeros past the end.
__device__ __forceinline__ uint4 gain_run(const Input& input, int64_t token, int run, bool stores_sum, float* squares) {
  const int column = run * kNormColumns + lane_index() * kOctet;
  const bool inside = column < input.width;
  const bool has_gain = input.gain.data != nullptr;
  const uint4 x = load_vector_or_zeros(input.x.row<uint16_t>(token) + column, inside);
  const uint4 addend =
      load_vector_or_zeros(input.addend.row<uint16_t>(token) + column, inside && input.addend.data != nullptr);
  const uint4 gain = load_vector_or_zeros(input.gain.row<uint16_t>(0) + column, inside && has_gain);

  float own_squares = 0;
  const auto add = [&](uint32_t x_pair, uint32_t addend_pair) {
    const uint32_t pair = pack_bf16(fmaf(input.x_scale, low_half(x_pair), low_half(addend_pair)),
                                    fmaf(input.x_scale, high_half(x_pair), high_half(addend_pair)));
    own_squares = fmaf(high_half(pair), high_half(pair), fmaf(low_half(pair), low_half(pair), own_squares));
    return pair;
  };
  const uint4 sum{add(x.x, addend.x), add(x.y, addend.y), add(x.z, addend.z), add(x.w, addend.w)};
  if (stores_sum && inside && input.sum.data != nullptr) {
    *reinterpret_cast<uint4*>(input.sum.row<uint16_t>(token) + column) = sum;
  }
  own_squares = warp_sum(own_squares);
  if (lane_index() == 0) squares[run] = own_squares;
  if (!has_gain) return sum;
  return {multiply_pairs(sum.x, gain.x), multiply_pairs(sum.y, gain.y), multiply_pairs(sum.z, gain.z),
          multiply_pairs(sum.w, gain.w)};
}

__device__ __forceinline__ float norm_factor(const Input& input, const float* squares) {
  float total = 0;
#pragma unroll 4
  for (int run = 0; run < norm_runs(input); ++run) total += squares[run];
  return input.factor(total);
}

// `gained` is the token's row, which may be its normed one.
__device__ __forceinline__ void store_normed_run(const Input& input, int64_t token, int run, const uint16_t* gained,
                                                 float factor) {
  const int column = run * kNormColumns + lane_index() * kOctet;
  if (column >= input.width) return;
  const uint4 pairs = *reinterpret_cast<const uint4*>(gained + column);
  const auto scaled = [&](uint32_t pair) { return pack_bf16(low_half(pair) * factor, high_half(pair) * factor); };
  *reinterpret_cast<uint4*>(input.normed.row<uint16_t>(token) + column) = {scaled(pairs.x), scaled(pairs.y),
                                                                           scaled(pairs.z), scaled(pairs.w)};
}

}  // namespace wd::cuda
