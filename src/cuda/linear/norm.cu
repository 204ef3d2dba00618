// The residual sum and RMSNorm. A block owns a token, and a thread eight neighbouring values at a time.
#include "cuda/linear/norm.cuh"
#include "cuda/runtime/step_launches.h"

namespace wd::cuda {
namespace {

constexpr int kMostNormWarps = 16;

__device__ __forceinline__ Floats8 load_sums(const Input& input, int token, int octet) {
  const Floats8 x = Floats8::of(load_vector(input.x.row<uint4>(token) + octet));
  Floats8 sums =
      Floats8::of(load_vector_or_zeros(input.addend.row<uint4>(token) + octet, input.addend.data != nullptr));
#pragma unroll
  for (int i = 0; i < kOctet; ++i) sums.at[i] = fmaf(input.x_scale, x.at[i], sums.at[i]);
  return sums;
}

__global__ void __launch_bounds__(kMostNormWarps* kWarpSize)
    norm_tokens(const __grid_constant__ Input input, const __grid_constant__ LinearScratch scratch, bool read_early) {
  __shared__ __align__(16) float squares[kMostNormWarps];
  // Early, so that a projection's weights stream in meanwhile. It reads nothing else before its own wait.
  release_next_kernel();
  if (!read_early) wait_for_earlier_kernels();
  const int token = blockIdx.x;
  const int octets = input.width / kOctet;
  const bool has_gain = input.gain.data != nullptr;
  const auto gain_at = [&](int octet) {
    return load_vector_or_zeros(input.gain.row<uint4>(0) + octet, has_gain && octet < octets);
  };
  const auto gained = [&](const Floats8& sums, const uint4& gain) { return has_gain ? sums.times(gain) : sums; };
  uint4 gain = gain_at(threadIdx.x);
  if (threadIdx.x < kMostNormWarps) squares[threadIdx.x] = 0;
  __syncthreads();
  wait_for_earlier_kernels();

  float own = 0;
#pragma unroll 1
  for (int octet = threadIdx.x; octet < octets; octet += blockDim.x) {
    const Floats8 sums = load_sums(input, token, octet);
#pragma unroll
    for (const float sum : sums.at) own = fmaf(sum, sum, own);
    if (input.sum.data != nullptr) input.sum.row<uint4>(token)[octet] = sums.rounded();
    if (scratch.gained.data != nullptr) scratch.gained.row<uint4>(token)[octet] = gained(sums, gain).rounded();
    gain = gain_at(octet + blockDim.x);
  }
  own = warp_sum(own);
  if (lane_index() == 0) squares[threadIdx.x / kWarpSize] = own;
  __syncthreads();
  float total = 0;
#pragma unroll
  for (const float part : squares) total += part;
  const float factor = has_gain ? norm_factor(input, total) : 1;
  if (scratch.factors != nullptr && threadIdx.x == 0) scratch.factors[token] = factor;
  if (input.normed.data == nullptr) return;
#pragma unroll 1
  for (int octet = threadIdx.x; octet < octets; octet += blockDim.x) {
    input.normed.row<uint4>(token)[octet] = gained(load_sums(input, token, octet), gain_at(octet)).rounded(factor);
  }
}

}  // namespace

void launch_norm(Launcher& launcher, const Input& input, const LinearScratch& scratch, bool read_early) {
  const int warps = std::min(ceil_div(input.width, kOctet * kWarpSize), kMostNormWarps);
  launcher.launch(norm_tokens, {dim3(input.tokens), warps, 0, true}, input, scratch, read_early);
}

}  // namespace wd::cuda
