// What a block of a dense projection owns.
#pragma once

#include "cuda/experts/tile/stage.cuh"
#include "cuda/linear/plan.h"
#include "cuda/ptx/loads.cuh"
#include "format/quantize_octet.h"

namespace wd::cuda {

constexpr int kHalfRows = kTileRows / 2;

struct Projection {
  LinearCall call;
  LinearPlan plan;
  Rows inputs;           // x, or the gained sums in the workspace
  const float* factors;  // with the latter
};

// One build of the kernel.
template <class CodecType, int Tokens>
struct Build {
  using Codec = CodecType;
  static constexpr bool kMany = Tokens > kFewTokens;
  static constexpr int kTokenTiles = Tokens / kFewTokens;
  // Packed BF16 has one scale a row, which is left to the epilogue.
  static constexpr bool kScalesStages = Codec::kScaled && !Codec::kExceptions;
  static constexpr int kMostTiles = most_panel_tiles(kMany, kScalesStages);
  static constexpr int kStageBytes = stage_bytes(Codec::Element::kBits);

  static __device__ __forceinline__ bool has_tile(const LinearPlan& plan, int tile) {
    return tile == 0 || (tile < kMostTiles && tile < plan.panel_tiles);
  }
  static __device__ __forceinline__ int tiles(const LinearPlan& plan) { return kMostTiles == 1 ? 1 : plan.panel_tiles; }
};

// A tile's halves are 16 neighbouring rows of one matrix, or 8 of gate and the same 8 of up.
struct Panel {
  int matrix;
  int first_row;
  int first_token;
  int tokens;
  bool gated;
  const Matrix* low;
  const Matrix* high;

  __device__ __forceinline__ explicit Panel(const Projection& work) : gated(work.call.linear.gated()) {
    const LinearPlan& plan = work.plan;
    const int index = plan.groups.divide(blockIdx.x);
    matrix = (index >= plan.panel_ends[0]) + (index >= plan.panel_ends[1]);
    first_row = (index - (matrix == 0 ? 0 : plan.panel_ends[matrix - 1])) * plan.panel_tiles * tile_outputs();
    first_token = plan.groups.remainder(blockIdx.x) * plan.group_tokens;
    tokens = min(plan.group_tokens, static_cast<int>(work.call.input.tokens) - first_token);
    low = &work.call.linear.matrices[matrix];
    high = &work.call.linear.matrices[gated ? 1 : matrix];
  }

  [[nodiscard]] __device__ __forceinline__ int tile_outputs() const { return gated ? kHalfRows : kTileRows; }

  [[nodiscard]] __device__ __forceinline__ Tile tile(int number) const {
    const int row = first_row + number * tile_outputs();
    if (gated) return {0, {row, row}, row < low->rows ? kTileRows : 0};
    return {0, {row, row + kHalfRows}, low->rows - row};
  }

  // Of each 16 threads, thread 2r + h stands for row r of half h.
  static __device__ __forceinline__ int half() { return threadIdx.x % 2; }
  [[nodiscard]] __device__ __forceinline__ const Matrix& own_matrix() const { return half() == 0 ? *low : *high; }
  [[nodiscard]] __device__ __forceinline__ int own_row(int tile) const {
    return first_row + tile * tile_outputs() + (gated ? 0 : half() * kHalfRows) + threadIdx.x % kTileRows / 2;
  }
};

}  // namespace wd::cuda
