// The router's matmul in BF16. It is small, so the time is one trip to memory: blocks split the experts and the columns
// until all of the weights are asked for at once. The selection adds up their partial sums.
#include "cuda/ptx/portable.cuh"
#include "cuda/router/launch.h"
#include "cuda/router/split.h"

namespace wd::cuda {
namespace {

constexpr int kTileRows = 16;
constexpr int kTileTokens = 8;
constexpr int kStepColumns = 32;

struct Matmul {
  Rows weights;
  Rows x;
  Rows sums;
  uint8_t* gate;
  RouterSplit split;
  int experts;
  int tokens;
  int hidden;
  unsigned gate_block = 0;
};

// Alignment changes how values are loaded and never how they are summed.
template <bool Aligned>
__device__ __forceinline__ uint4 load_octet(const uint16_t* values, bool inside) {
  uint4 v{};
  if constexpr (Aligned) {
    asm volatile(
        "{ .reg .pred inside; setp.ne.u32 inside, %5, 0;\n"
        "@inside ld.global.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4]; }"
        : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
        : "l"(values), "r"(static_cast<int>(inside)));
  } else if (inside) {
    const auto pair = [&](int i) { return values[i] | (uint32_t{values[i + 1]} << 16); };
    v = {pair(0), pair(2), pair(4), pair(6)};
  }
  return v;
}

// A lane's sums for one token, which are for neighbouring experts.
template <int RowTiles>
struct alignas(8 * RowTiles) LaneSums {
  float values[2 * RowTiles];
};

// The grid is (tiles of experts and then the gate, slices, tiles of tokens).
template <int RowTiles, int TokenTiles, int Lines, bool Aligned>
__global__ void __launch_bounds__(RouterSplit::kMostWarps* kWarpSize, 1)
    router_matmul(const __grid_constant__ Matmul step) {
  constexpr int kWarpColumns = Lines * RouterSplit::kLineColumns;
  constexpr int kSteps = kWarpColumns / kStepColumns;
  constexpr int kLaneRows = 2 * RowTiles;
  constexpr int kLaneTokens = 2 * TokenTiles;
  using Sums = LaneSums<RowTiles>;
  extern __shared__ __align__(16) uint8_t shared[];
  auto* partial = reinterpret_cast<Sums(*)[kLaneTokens][kWarpSize]>(shared);
  // Early, which is safe since the selection touches nothing, and releases nothing, before its own wait.
  release_next_kernel();
  if (step.tokens == 0) return;  // never, but it keeps ptxas from moving the release below the address arithmetic
  const RouterSplit& split = step.split;
  const unsigned warp = threadIdx.x / kWarpSize;
  const unsigned lane = threadIdx.x % kWarpSize;
  const unsigned first_token = blockIdx.z * TokenTiles * kTileTokens;
  const bool is_gate = blockIdx.x == step.gate_block;
  const unsigned first_row = (is_gate ? split.gate_row() : blockIdx.x * RowTiles * kTileRows) + lane / 4 * kLaneRows;
  const Rows matrix{is_gate ? step.gate : step.weights.data, is_gate ? 0 : step.weights.stride, WD_BF16};

  // Rows and tokens past the end repeat the last one.
  const uint16_t* weights[kLaneRows];
  const uint16_t* x[TokenTiles];
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) weights[i] = matrix.row<uint16_t>(min(first_row + i, step.experts - 1U));
#pragma unroll
  for (int i = 0; i < TokenTiles; ++i) {
    x[i] = step.x.row<uint16_t>(min(first_token + i * kTileTokens + lane / 4, step.tokens - 1U));
  }
  const unsigned end = min(step.hidden, (blockIdx.y + 1) * split.slice_columns);
  unsigned base = blockIdx.y * split.slice_columns + warp * kWarpColumns;
  wait_for_earlier_kernels();

  float sums[RowTiles][TokenTiles][4] = {};
#pragma unroll 1
  do {
    const unsigned column = base + lane % 4 * 8;
    uint4 a[kSteps][kLaneRows];
    uint4 b[kSteps][TokenTiles];
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        a[s][i] = load_octet<Aligned>(weights[i] + column + s * kStepColumns, column + s * kStepColumns < end);
      }
    }
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
#pragma unroll
      for (int i = 0; i < TokenTiles; ++i) {
        b[s][i] = load_octet<Aligned>(x[i] + column + s * kStepColumns, column + s * kStepColumns < end);
      }
    }
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
#pragma unroll
      for (int tile = 0; tile < RowTiles * TokenTiles; ++tile) {
        const uint4& low = a[s][tile % RowTiles * 2];
        const uint4& high = a[s][tile % RowTiles * 2 + 1];
        const uint4& tokens = b[s][tile / RowTiles];
        mma(sums[tile % RowTiles][tile / RowTiles], low.x, high.x, low.y, high.y, tokens.x, tokens.y);
        mma(sums[tile % RowTiles][tile / RowTiles], low.z, high.z, low.w, high.w, tokens.z, tokens.w);
      }
    }
  } while ((base += split.warps * kWarpColumns) < end);

#pragma unroll
  for (int item = 0; item < kLaneTokens; ++item) {
    Sums own;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) own.values[i] = sums[i / 2][item / 2][i % 2 * 2 + item % 2];
    partial[warp][item][lane] = own;
  }
  __syncthreads();

#pragma unroll 1
  for (unsigned item = warp; item < kLaneTokens; item += split.warps) {
    const unsigned token = first_token + item / 2 * kTileTokens + lane % 4 * 2 + item % 2;
    Sums parts[RouterSplit::kMostWarps] = {};
#pragma unroll
    for (int other = 0; other < RouterSplit::kMostWarps; ++other) {
      if (other == 0 || other < split.warps) parts[other] = partial[other][item][lane];
    }
#pragma unroll
    for (int other = 1; other < RouterSplit::kMostWarps; ++other) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) parts[0].values[i] += parts[other].values[i];
    }
    if (static_cast<int>(token) < step.tokens) {
      *reinterpret_cast<Sums*>(step.sums.row<float>(token) + split.sum_index(first_row, blockIdx.y)) = parts[0];
    }
  }
}

template <int RowTiles, int TokenTiles, bool Aligned = true>
void launch_tiles_of(Launcher& launcher, Matmul step) {
  step.gate_block = ceil_div(step.experts, RowTiles * kTileRows);
  const dim3 blocks(step.gate_block + (step.gate != nullptr ? 1 : 0), step.split.slices,
                    ceil_div(step.tokens, TokenTiles * kTileTokens));
  const int warp_bytes = RowTiles * kTileRows * TokenTiles * kTileTokens * sizeof(float);
  const Grid grid{.blocks = blocks,
                  .warps = step.split.warps,
                  .shared_bytes = step.split.warps * warp_bytes,
                  .shared_percent = kRouterSharedPercent};
  launcher.launch(step.split.warp_lines == 1 ? router_matmul<RowTiles, TokenTiles, 1, Aligned>
                                             : router_matmul<RowTiles, TokenTiles, 2, Aligned>,
                  grid, step);
}

bool aligned(const Rows& rows, int count) {
  return reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 && (count == 1 || rows.stride % 16 == 0);
}

}  // namespace

void launch_router_matmul(Launcher& launcher, const RouteStep& route, const Rows& partial_sums) {
  const LinearStep& logits = route.logits;
  const Rows gate = route.gate ? route.gate->weights : Rows{};
  const Matmul step{.weights = logits.weights,
                    .x = logits.x,
                    .sums = partial_sums,
                    .gate = gate.data,
                    .split = RouterSplit::of(logits.outputs, logits.hidden),
                    .experts = logits.outputs,
                    .tokens = logits.tokens,
                    .hidden = logits.hidden};
  // Larger tiles read less from L2 in all, and smaller ones spread the reading over more multiprocessors.
  const auto fits = [&](int rows, int tokens) {
    const int blocks = ceil_div(step.experts, rows) * step.split.slices * ceil_div(step.tokens, tokens);
    return step.tokens <= tokens || blocks <= launcher.gpu().multiprocessors;
  };
  if (!aligned(step.x, step.tokens) || !aligned(step.weights, step.experts) || !aligned(gate, 1)) {
    launch_tiles_of<1, 1, false>(launcher, step);
  } else if (fits(16, 8)) {
    launch_tiles_of<1, 1>(launcher, step);
  } else if (fits(16, 16)) {
    launch_tiles_of<1, 2>(launcher, step);
  } else if (fits(16, 32)) {
    launch_tiles_of<1, 4>(launcher, step);
  } else {
    launch_tiles_of<2, 4>(launcher, step);
  }
}

}  // namespace wd::cuda
