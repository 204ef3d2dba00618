// y = residual + scale * (factor * W gained + bias), where gained = BF16(gain * sum) and the factor is the norm's.
//
// A block owns 16 rows, or 8 of gate and 8 of up, for a group of up to 32 tokens. Weights do not depend on the kernel
// before, so each warp asks for its stages of them first, and only then waits. Each weight is read from memory once;
// every block reads its tokens' inputs from L2. The warps' sums meet in shared memory, in the order of the warps.
#include "cuda/linear/multiply.cuh"
#include "cuda/linear/norm.cuh"
#include "cuda/runtime/step_launches.h"
#include "format/formats.h"

namespace wd::cuda {
namespace {

constexpr int kHalfRows = kTileRows / 2;

struct Projection {
  LinearCall call;
  LinearPlan plan;
  Rows gained;           // x itself, or the workspace; not used by a fused plan
  const float* factors;  // null where they are 1, or in a fused plan
};

// What a block owns. Thread 8t + r finishes row r of both halves for token t.
struct Share {
  int tile;
  int matrix;
  int row;
  int first_token;
  int tokens;

  __device__ __forceinline__ explicit Share(const Projection& work) {
    const LinearPlan& plan = work.plan;
    tile = plan.groups.divide(blockIdx.x);
    matrix = (tile >= plan.tile_ends[0]) + (tile >= plan.tile_ends[1]);
    row = (tile - (matrix == 0 ? 0 : plan.tile_ends[matrix - 1])) * (work.call.linear.gated() ? kHalfRows : kTileRows);
    first_token = plan.groups.remainder(blockIdx.x) * plan.group_tokens;
    tokens = min(plan.group_tokens, static_cast<int>(work.call.input.tokens) - first_token);
  }
};

// Threads 0 to 15 each fetch one row's. The loads are apart from their use, so that the weights can go in between.
template <class Codec>
class FactsLoader {
 public:
  __device__ __forceinline__ FactsLoader(const Matrix& low, const Matrix& high, const Tile& tile)
      : matrix_(threadIdx.x < kHalfRows ? low : high) {
    if (threadIdx.x >= kTileRows) return;
    const int first = threadIdx.x < kHalfRows ? tile.first_rows[0] : tile.first_rows[1];
    const int row = min(first + static_cast<int>(threadIdx.x % kHalfRows), matrix_.rows - 1);
    if (matrix_.bias.data != nullptr) bias_ = request_real(matrix_.bias.at(0, row), matrix_.bias_dtype);
    global_scale_ = matrix_.global_scale(0);
    if constexpr (Codec::kExceptions) {
      record_ = matrix_.exceptions.record(0, row);
      scale_ = load_global(matrix_.scale_row(0, row));
    }
  }

  __device__ __forceinline__ void store(RowFacts* facts) const {
    if (threadIdx.x >= kTileRows) return;
    const float bias = matrix_.bias.data == nullptr ? 0 : decode_real(bias_, matrix_.bias_dtype);
    facts[threadIdx.x] = {record_, e8m0_to_float(scale_), global_scale_, bias};
    if (Codec::kExceptions && record_.listed_within(matrix_.exceptions.list_size) != 0) {
      prefetch_line(matrix_.exceptions.list + record_.second);
    }
  }

 private:
  const Matrix& matrix_;
  ExceptionRecord record_{};
  uint32_t scale_ = 0;
  uint32_t bias_ = 0;
  float global_scale_ = 1;
};

// Brings the group's gained sums within reach. Every thread of the block takes part.
__device__ __forceinline__ GroupInputs fetch_inputs(const Projection& work, const Share& share, uint8_t* shared) {
  const Input& input = work.call.input;
  const LinearPlan& plan = work.plan;
  const GroupInputs global{work.gained.row<uint8_t>(share.first_token), work.gained.stride, share.tokens, input.width};
  if (plan.inputs == Inputs::kGlobal) return global;

  const int runs = norm_runs(input);
#pragma unroll 1
  for (int token = 0; token < share.tokens; ++token) {
#pragma unroll 1
    for (int run = warp_index(); run < runs; run += plan.warps) {
      const int column = run * kNormColumns + lane_index() * kOctet;
      auto* to = reinterpret_cast<uint4*>(shared + plan.staged + token * plan.staged_stride) + column / kOctet;
      if (plan.inputs == Inputs::kFused) {
        float* squares = reinterpret_cast<float*>(shared + plan.squares) + token * runs;
        *to = gain_run(input, share.first_token + token, run, share.tile == 0, squares);
      } else if (column < input.width) {
        copy_16_async(__cvta_generic_to_shared(to), global.row(token) + column);
      }
    }
  }
  if (plan.inputs == Inputs::kCopied) wait_for_all_copies();
  __syncthreads();
  return {shared + plan.staged, plan.staged_stride, share.tokens, input.width};
}

__device__ __forceinline__ float fused_factor(const Projection& work, const uint8_t* shared, int token) {
  const Input& input = work.call.input;
  return norm_factor(input, reinterpret_cast<const float*>(shared + work.plan.squares) + token * norm_runs(input));
}

// The tiles share out the runs, and a block gives its own to its last warps, which have no outputs to finish.
__device__ __forceinline__ void store_normed(const Projection& work, const Share& share, const GroupInputs& inputs,
                                             const uint8_t* shared) {
  const Input& input = work.call.input;
  const LinearPlan& plan = work.plan;
  const int first = share.tile + (plan.warps - 1 - warp_index()) * plan.tiles();
#pragma unroll 1
  for (int run = first; run < norm_runs(input); run += plan.warps * plan.tiles()) {
#pragma unroll 1
    for (int token = 0; token < share.tokens; ++token) {
      store_normed_run(input, share.first_token + token, run, inputs.row(token), fused_factor(work, shared, token));
    }
  }
}

// One thread's two outputs, or one where the halves are gate and up.
class Outputs {
 public:
  // Asks for what they need from global memory.
  __device__ __forceinline__ Outputs(const Projection& work, const Share& share) : work_(work), share_(share) {
    if (token() >= share.tokens) return;
    if (work.factors != nullptr) factor_ = work.factors[share.first_token + token()];
    const Rows& residual = work.call.output.residual;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (residual.data == nullptr || !exists(half)) continue;
      residuals_[half] = request_real(residual.at(share.first_token + token(), column(half)), residual.dtype);
    }
  }

  template <class Codec>
  __device__ __forceinline__ void store(const Matrix& low, const Matrix& high, const GroupInputs& inputs,
                                        const uint8_t* shared) const {
    if (token() >= share_.tokens) return;
    const LinearPlan& plan = work_.plan;
    const Linear& linear = work_.call.linear;
    const Output& output = work_.call.output;
    const float factor = plan.inputs == Inputs::kFused ? fused_factor(work_, shared, token()) : factor_;
    float results[2] = {};
#pragma unroll 8
    for (int warp = 0; warp < plan.summing_warps; ++warp) {
      const int buffer = warp * plan.depth * stage_bytes(Codec::Element::kBits);
      const float2 part = reinterpret_cast<const float2*>(shared + buffer)[threadIdx.x];
      results[0] += part.x;
      results[1] += part.y;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowFacts& facts =
          reinterpret_cast<const RowFacts*>(shared + plan.facts)[half * kHalfRows + threadIdx.x % kHalfRows];
      float dot = results[half];
      if constexpr (Codec::kExceptions) {
        dot = (half == 0 ? low : high)
                  .exceptions.added_to(__fmul_rn(dot, facts.packed_scale), facts.exceptions, inputs.row(token()));
      }
      results[half] = fmaf(dot * facts.global_scale, factor, facts.bias);
    }
#pragma unroll 1
    for (int half = 0; half < 2 && exists(half); ++half) {
      float result = half == 0 ? results[0] : results[1];
      if (linear.activated) result = linear.activation(result, linear.gated() ? results[1] : result);
      const uint32_t residual = half == 0 ? residuals_[0] : residuals_[1];
      output.y.store(share_.first_token + token(), column(half),
                     fmaf(output.scale, result, decode_real(residual, output.y.dtype)));
    }
  }

 private:
  static __device__ __forceinline__ int token() { return threadIdx.x / kHalfRows; }
  __device__ __forceinline__ int row(int half) const { return share_.row + half * kHalfRows + threadIdx.x % kHalfRows; }
  __device__ __forceinline__ int column(int half) const {
    return work_.call.linear.first_output(share_.matrix) + row(half);
  }
  __device__ __forceinline__ bool exists(int half) const {
    const Linear& linear = work_.call.linear;
    return row(half) < linear.matrices[share_.matrix].rows && (half == 0 || !linear.gated());
  }

  const Projection& work_;
  const Share& share_;
  float factor_ = 1;
  uint32_t residuals_[2] = {};
};

template <class Codec, int TokenTiles>
__global__ void __launch_bounds__(resident_linear_warps(WarpProduct<Codec, TokenTiles>::kStageScales, TokenTiles > 1) *
                                      kWarpSize,
                                  1) project(const __grid_constant__ Projection work) {
  extern __shared__ __align__(kStageAlignment) uint8_t shared[];
  const Linear& linear = work.call.linear;
  const LinearPlan& plan = work.plan;
  if (!linear.read_early) wait_for_earlier_kernels();

  const Share share(work);
  const bool gated = linear.gated();
  const Matrix& low = linear.matrices[share.matrix];
  const Matrix& high = linear.matrices[gated ? 1 : share.matrix];
  const Tile tile{0, {share.row, gated ? share.row : share.row + kHalfRows}, gated ? kTileRows : low.rows - share.row};
  const bool sums = warp_index() < plan.summing_warps;
  WarpProduct<Codec, TokenTiles> product(plan, low, high, __cvta_generic_to_shared(shared));
  const FactsLoader<Codec> facts(low, high, tile);
  if (plan.inputs == Inputs::kFused) prefetch_gain(work.call.input);
  if (sums) product.request(tile);
  facts.store(reinterpret_cast<RowFacts*>(shared + plan.facts));
  wait_for_earlier_kernels();
  release_next_kernel();

  const Outputs outputs(work, share);
  const GroupInputs inputs = fetch_inputs(work, share, shared);
  if (sums) {
    float own[TokenTiles][4] = {};
    product.multiply(own, inputs, scale_dtype_of<Codec>(low));
    // The warp's first stage is free now.
    auto* parts = reinterpret_cast<float2*>(shared + warp_index() * plan.depth * stage_bytes(Codec::Element::kBits));
#pragma unroll
    for (int i = 0; i < 2 * TokenTiles; ++i) {
      const int token = i / 2 * kFewTokens + lane_index() % 4 * 2 + i % 2;
      parts[token * kHalfRows + lane_index() / 4] = {own[i / 2][i % 2], own[i / 2][2 + i % 2]};
    }
  }
  __syncthreads();
  outputs.store<Codec>(low, high, inputs, shared);
  if (plan.inputs == Inputs::kFused && work.call.input.normed.data != nullptr)
    store_normed(work, share, inputs, shared);
}

}  // namespace

void launch_projection(Launcher& launcher, const LinearCall& call, const LinearScratch& scratch) {
  const LinearPlan plan = plan_linear(call, launcher.gpu());
  if (plan.norm_first) launch_norm(launcher, call.input, scratch);
  const Projection work{call, plan, plan.norm_first ? scratch.gained : call.input.x,
                        plan.norm_first ? scratch.factors : nullptr};
  with_codec(call.linear.format, [&]<class Codec>(Codec) {
    launcher.launch(plan.group_tokens > kFewTokens ? project<Codec, kManyTokens / kFewTokens> : project<Codec, 1>,
                    {dim3(plan.tiles() * plan.groups.divisor), plan.warps, plan.shared_bytes, true}, work);
  });
}

}  // namespace wd::cuda
