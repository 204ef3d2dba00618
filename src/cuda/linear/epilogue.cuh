// From the warps' sums to y. Of each 16 threads, one finishes each row of every tile for one token.
//
// One warp runs this alone, at several cycles an instruction, while the next kernel waits. So whatever can be is worked
// out before the kernel's own wait.
#pragma once

#include "cuda/linear/panel.cuh"

namespace wd::cuda {

// A thread fetches one row's. The loads are apart from their use, so that the weights can be asked for in between.
template <class Build>
class FactsLoader {
 public:
  __device__ __forceinline__ FactsLoader(const LinearPlan& plan, const Panel& panel)
      : matrix_(panel.own_matrix()), has_row_(threadIdx.x < Build::tiles(plan) * kTileRows) {
    if (!has_row_) return;
    const int row = min(panel.own_row(threadIdx.x / kTileRows), matrix_.rows - 1);
    if (matrix_.bias.data != nullptr) bias_ = request_real(matrix_.bias.at(0, row), matrix_.bias_dtype);
    global_scale_ = matrix_.global_scale(0);
    if constexpr (Build::Codec::kExceptions) {
      record_ = matrix_.exceptions.record(0, row);
      scale_ = load_global(matrix_.scale_row(0, row));
    }
  }

  __device__ __forceinline__ void store(RowFacts* all) const {
    if (!has_row_) return;
    RowFacts facts{{}, {}, e8m0_to_float(scale_), global_scale_, decode_real(bias_, matrix_.bias_dtype)};
    if constexpr (Build::Codec::kExceptions) {
      const Exceptions& exceptions = matrix_.exceptions;
      const uint32_t listed = record_.listed_within(exceptions.list_size);
      if (listed > RowFacts::kEntries) facts.longer = record_;
#pragma unroll
      for (int i = 0; i < RowFacts::kEntries; ++i) {
        uint32_t entry = record_.listed() != 0 || i > 1 ? 0 : i == 0 ? record_.first : record_.second;
        if (i < listed && listed <= RowFacts::kEntries) entry = exceptions.list[record_.second + i];
        facts.entries[i] = entry >> 16 < exceptions.columns ? entry : 0;
      }
    }
    all[threadIdx.x] = facts;
  }

 private:
  const Matrix& matrix_;
  bool has_row_;
  ExceptionRecord record_{};
  uint32_t scale_ = 0;
  uint32_t bias_ = 0;
  float global_scale_ = 1;
};

// A thread's outputs for one token.
template <class Build>
class Outputs {
 public:
  __device__ __forceinline__ Outputs(const Projection& work, const Panel& panel, const uint8_t* shared, int token)
      : work_(work), panel_(panel), shared_(shared), token_(token) {
    const Output& output = work.call.output;
    const int64_t row = panel.first_token + token;
    const int column = work.call.linear.first_output(panel.matrix) + panel.own_row(0);
    const bool stores = token < panel.tokens && !(panel.gated && Panel::half() == 1);
    rows_left_ = pinned(stores ? panel.low->rows - panel.own_row(0) : 0);
    y_ = pinned(output.y.at(row, column));
    residual_ = pinned(output.residual.data == nullptr ? nullptr : output.residual.at(row, column));
  }

  // Asks for what they need from global memory.
  __device__ __forceinline__ void request() {
    if (token_ >= panel_.tokens) return;
    if (work_.factors != nullptr) factor_ = float_from_bits(load_global(work_.factors + panel_.first_token + token_));
#pragma unroll
    for (int tile = 0; tile < Build::kMostTiles; ++tile) {
      if (!Build::has_tile(work_.plan, tile)) continue;
      if (residual_ != nullptr && exists(tile)) residuals_[tile] = request_real(residual_ + bytes_to(tile), dtype());
#pragma unroll
      for (int i = 0; i < RowFacts::kEntries && Build::Codec::kExceptions; ++i) {
        const uint32_t entry = facts(tile).entries[i];
        if (entry != 0) exception_inputs_[tile][i] = load_global(inputs() + (entry >> 16));
      }
    }
  }

  // Both halves of a warp take part.
  __device__ __forceinline__ void store() const {
    if ((token_ & ~1) >= panel_.tokens) return;
    const Linear& linear = work_.call.linear;
#pragma unroll
    for (int tile = 0; tile < Build::kMostTiles; ++tile) {
      if (!Build::has_tile(work_.plan, tile)) continue;
      float result = fmaf(dot(tile) * facts(tile).global_scale, factor_, facts(tile).bias);
      if (linear.activated) {
        result = linear.activation(result, __shfl_xor_sync(kAllLanes, result, panel_.gated ? 1 : 0));
      }
      result = fmaf(work_.call.output.scale, result, decode_real(residuals_[tile], dtype()));
      store_real(y_ + bytes_to(tile), dtype(), result, exists(tile));
    }
  }

 private:
  __device__ __forceinline__ wd_dtype dtype() const { return work_.call.output.y.dtype; }
  __device__ __forceinline__ bool exists(int tile) const { return tile * panel_.tile_outputs() < rows_left_; }
  __device__ __forceinline__ int bytes_to(int tile) const {
    return tile * panel_.tile_outputs() * dtype_bytes(dtype());
  }
  __device__ __forceinline__ const uint16_t* inputs() const {
    return work_.inputs.row<uint16_t>(panel_.first_token + token_);
  }
  __device__ __forceinline__ const RowFacts& facts(int tile) const {
    return reinterpret_cast<const RowFacts*>(shared_ + work_.plan.facts)[tile * kTileRows + threadIdx.x % kTileRows];
  }

  __device__ __forceinline__ float dot(int tile) const {
    const int warps = work_.plan.summing_warps;
    const float* parts = reinterpret_cast<const float*>(shared_ + tile * warps * Build::kStageBytes) +
                         token_ * kTileRows + threadIdx.x % kTileRows;
    float part[kMostLinearWarps];
    static_assert(kMostLinearWarps == 8);
#pragma unroll
    for (int warp = 0; warp < kMostLinearWarps; ++warp)
      part[warp] = warp < warps ? parts[warp * (Build::kStageBytes / 4)] : 0;
    float sum = ((part[0] + part[1]) + (part[2] + part[3])) + ((part[4] + part[5]) + (part[6] + part[7]));
    if constexpr (Build::Codec::kExceptions) {
      sum = __fmul_rn(sum, facts(tile).packed_scale);
#pragma unroll
      for (int i = 0; i < RowFacts::kEntries; ++i) {
        sum = fmaf(low_half(facts(tile).entries[i]), low_half(exception_inputs_[tile][i]), sum);
      }
      if (!facts(tile).longer.empty() && token_ < panel_.tokens) {
        sum = panel_.own_matrix().exceptions.added_to(sum, facts(tile).longer, inputs());
      }
    }
    return sum;
  }

  const Projection& work_;
  const Panel& panel_;
  const uint8_t* shared_;
  int token_;
  int rows_left_;
  uint8_t* y_;
  const uint8_t* residual_;
  float factor_ = 1;
  uint32_t residuals_[Build::kMostTiles] = {};
  uint32_t exception_inputs_[Build::kMostTiles][RowFacts::kEntries] = {};
};

}  // namespace wd::cuda
