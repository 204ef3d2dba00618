// The residual sum and RMSNorm. A block owns a token, and a thread eight neighbouring values at a time.
#include "cuda/linear/norm.cuh"
#include "cuda/runtime/step_launches.h"

namespace wd::cuda {
namespace {

constexpr int kMostNormWarps = 16;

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
  uint4 gain = gain_at(threadIdx.x);
  uint4* gained = scratch.gained.row<uint4>(token);
  if (threadIdx.x < kMostNormWarps) squares[threadIdx.x] = 0;
  __syncthreads();
  wait_for_earlier_kernels();

  float own = 0;
#pragma unroll 1
  for (int octet = threadIdx.x; octet < octets; octet += blockDim.x) {
    const uint4 x = load_vector(input.x.row<uint4>(token) + octet);
    const uint4 addend = load_vector_or_zeros(input.addend.row<uint4>(token) + octet, input.addend.data != nullptr);
    const uint4 sum = each_pair(x, addend, [&](uint32_t x_pair, uint32_t addend_pair) {
      const uint32_t pair = pack_bf16(fmaf(input.x_scale, low_half(x_pair), low_half(addend_pair)),
                                      fmaf(input.x_scale, high_half(x_pair), high_half(addend_pair)));
      own = fmaf(high_half(pair), high_half(pair), fmaf(low_half(pair), low_half(pair), own));
      return pair;
    });
    if (input.sum.data != nullptr) input.sum.row<uint4>(token)[octet] = sum;
    gained[octet] = has_gain ? gained_octet(sum, gain) : sum;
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
    input.normed.row<uint4>(token)[octet] = scaled_octet(gained[octet], factor);
  }
}

}  // namespace

void launch_norm(Launcher& launcher, const Input& input, const LinearScratch& scratch, bool read_early) {
  const int warps = std::min(ceil_div(input.width, kOctet * kWarpSize), kMostNormWarps);
  launcher.launch(norm_tokens, {dim3(input.tokens), warps, 0, true}, input, scratch, read_early);
}

}  // namespace wd::cuda
