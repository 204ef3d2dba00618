// A norm of x and a few BF16 rows, such as a router's, in one launch. They have too few bytes to hide anything behind,
// so the code after the wait is short and has no branch.
//
// A block owns 8 rows for 8 tokens, and a warp 256 of their columns, in registers and with the gain multiplied in. The
// mma's other 8 rows hold x, so its diagonal there has each token's sum of squares. Block t also writes token t's
// normed row.
#include "cuda/linear/norm.cuh"
#include "cuda/linear/plan.h"
#include "cuda/runtime/step_launches.h"

namespace wd::cuda {
namespace {

constexpr int kBlockRows = 8;
constexpr int kSteps = 8;
constexpr int kStepOctets = 4;
constexpr int kMostWarps = kWidestLogitsRow / (kWarpSize * kOctet);

// One value from each warp, or zero. The padding spreads them over the banks.
struct alignas(16) Parts {
  float of_warp[kMostWarps + 4];

  [[nodiscard]] __device__ __forceinline__ float total() const {
    float sums[4] = {};
#pragma unroll
    for (int warp = 0; warp < kMostWarps; ++warp) sums[warp % 4] += of_warp[warp];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

struct Board {
  Parts dots[kFewTokens][kBlockRows];
  Parts squares[kFewTokens];
};

__device__ __forceinline__ uint4 gained_octet(const uint4& weights, const uint4& gain) {
  return {multiply_pairs(weights.x, gain.x), multiply_pairs(weights.y, gain.y), multiply_pairs(weights.z, gain.z),
          multiply_pairs(weights.w, gain.w)};
}

// The grid is (blocks of rows, groups of tokens). Rows and tokens past the end repeat the last one.
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 1) normed_logits(const __grid_constant__ LinearCall call) {
  __shared__ Board board;
  if (!call.linear.read_early) wait_for_earlier_kernels();
  const Input& input = call.input;
  const Matrix& matrix = call.linear.matrices[0];
  const int first_token = blockIdx.y * kFewTokens;
  const int tokens = min(kFewTokens, static_cast<int>(input.tokens) - first_token);
  const int octets = input.width / kOctet;
  const int warp = threadIdx.x / kWarpSize;
  const int quad = lane_index() / 4;
  const int octet = warp * kWarpSize + lane_index() % 4;
  const auto row_of = [&](int index) {
    return min(static_cast<int>(blockIdx.x) * kBlockRows + index, matrix.rows - 1);
  };
  const auto load_steps = [&](uint4(&steps)[kSteps], const uint4* first) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i)
      steps[i] = load_vector_or_zeros(first + i * kStepOctets, i * kStepOctets < octets - octet);
  };

  uint4 weights[kSteps];
  uint4 others[kSteps];
  load_steps(weights, reinterpret_cast<const uint4*>(matrix.weights.at(0, row_of(quad))) + octet);
  load_steps(others, input.gain.row<uint4>(0) + octet);
#pragma unroll
  for (int i = 0; i < kSteps; ++i) weights[i] = pinned(gained_octet(weights[i], others[i]));
  const bool norms = input.normed.data != nullptr && blockIdx.x < tokens && threadIdx.x < octets;
  const uint4 gain = load_vector_or_zeros(input.gain.row<uint4>(0) + threadIdx.x, norms);
  // Thread 8t + r finishes row r for token t.
  const int row = threadIdx.x % kBlockRows;
  const int token = threadIdx.x / kBlockRows % kFewTokens;
  const bool stores = threadIdx.x < tokens * kBlockRows && blockIdx.x * kBlockRows + row < matrix.rows;
  const float scale = pinned(matrix.global_scale(0) * call.output.scale);
  const float bias = pinned(matrix.bias_at(0, row_of(row)) * call.output.scale);
  uint8_t* y = pinned(call.output.y.at(first_token + token, row_of(row)));
  const uint4* x = pinned(input.x.row<uint4>(first_token + min(quad, tokens - 1)) + octet);
#pragma unroll 1
  for (int i = threadIdx.x; i < sizeof board / sizeof(float4); i += blockDim.x)
    reinterpret_cast<float4*>(&board)[i] = {};
  __syncthreads();
  wait_for_earlier_kernels();
  release_next_kernel();

  load_steps(others, x);
  float sums[2][4] = {};
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    mma(sums[0], weights[i].x, others[i].x, weights[i].y, others[i].y, others[i].x, others[i].y);
    mma(sums[1], weights[i].z, others[i].z, weights[i].w, others[i].w, others[i].z, others[i].w);
  }
  const uint4 own = load_vector_or_zeros(input.x.row<uint4>(first_token + blockIdx.x) + threadIdx.x, norms);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int column = lane_index() % 4 * 2 + i;
    board.dots[column][quad].of_warp[warp] = sums[0][i] + sums[1][i];
    if (column == quad) board.squares[quad].of_warp[warp] = sums[0][2 + i] + sums[1][2 + i];
  }
  __syncthreads();
  const float result =
      fmaf(board.dots[token][row].total() * scale, norm_factor(input, board.squares[token].total()), bias);
  store_real(y, call.output.y.dtype, result, stores);
  const uint4 normed =
      Floats8::of(own).times(gain).rounded(norm_factor(input, board.squares[blockIdx.x % kFewTokens].total()));
  if (norms) input.normed.row<uint4>(first_token + blockIdx.x)[threadIdx.x] = normed;
}

}  // namespace

void launch_logits(Launcher& launcher, const LinearCall& call) {
  const auto tokens = static_cast<int>(call.input.tokens);
  const dim3 blocks(std::max(ceil_div(call.linear.outputs(), kBlockRows), std::min(tokens, kFewTokens)),
                    ceil_div(tokens, kFewTokens));
  const int warps = std::max(ceil_div(call.input.width, kWarpSize * kOctet), kFewTokens * kBlockRows / kWarpSize);
  launcher.launch(normed_logits, {blocks, warps, 0, true}, call);
}

}  // namespace wd::cuda
