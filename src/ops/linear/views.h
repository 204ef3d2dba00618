// A dense projection as the back ends get it: checked, with defaults filled in, and plain enough to pass to a kernel.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "ops/moe/views.h"

namespace wd {

// A projection multiplies by the gained sum, BF16(gain * sum), and applies the norm's factor to each dot product. So
// nothing has to wait for the mean square. `normed` does wait, and is rounded once.
struct Input {
  int64_t tokens;
  int width;
  float x_scale;
  float epsilon;
  Rows x;
  Rows addend;  // this and the rest are optional
  Rows gain;
  Rows sum;
  Rows normed;

  // Whether x can be multiplied where it lies.
  [[nodiscard]] WD_HOST_DEVICE bool plain() const {
    return x_scale == 1 && addend.data == nullptr && gain.data == nullptr && sum.data == nullptr &&
           normed.data == nullptr;
  }
  [[nodiscard]] Input slice(int64_t first, int64_t most) const {
    return {std::min(most, tokens - first),
            width,
            x_scale,
            epsilon,
            x.from(first),
            addend.from(first),
            gain,
            sum.from(first),
            normed.from(first)};
  }
};

constexpr int kMaxMatrices = 3;

struct Linear {
  wd_format format;
  int count;
  Matrix matrices[kMaxMatrices];
  bool activated;
  Activation activation;
  bool read_early;

  // Whether an output takes a row of the first matrix and one of the second.
  [[nodiscard]] WD_HOST_DEVICE bool gated() const { return activated && activation.gated(); }

  // Where the results of a matrix start in y.
  [[nodiscard]] WD_HOST_DEVICE int first_output(int matrix) const {
    return (matrix > 0 ? matrices[0].rows : 0) + (matrix > 1 ? matrices[1].rows : 0);
  }
  [[nodiscard]] int outputs() const {
    return activated ? matrices[0].rows : first_output(count - 1) + matrices[count - 1].rows;
  }
};

struct Output {
  Rows y;
  Rows residual;  // optional
  float scale;

  [[nodiscard]] WD_HOST_DEVICE float residual_at(int64_t token, int column) const {
    return residual.data == nullptr ? 0.0F : residual.load(token, column);
  }
  [[nodiscard]] Output from(int64_t token) const { return {y.from(token), residual.from(token), scale}; }
};

struct LinearCall {
  Linear linear;
  Input input;
  Output output;
};

// The workspace: the gained sums and the norm's factors of one chunk of tokens.
struct LinearScratch {
  static constexpr int kChunkTokens = 64;
  static constexpr size_t kFactorBytes = kChunkTokens * sizeof(float);

  float* factors;
  Rows gained;

  static size_t bytes(int width, int64_t tokens) {
    return kFactorBytes + (static_cast<size_t>(std::min<int64_t>(tokens, kChunkTokens)) * width * sizeof(uint16_t));
  }
  static LinearScratch in(void* workspace, int width) {
    return {static_cast<float*>(workspace),
            {static_cast<uint8_t*>(workspace) + kFactorBytes, int64_t{width} * dtype_bytes(WD_BF16), WD_BF16}};
  }
};

// Calls run(chunk) for each run of tokens that the workspace holds.
template <class Run>
void for_each_chunk(const LinearCall& call, const Run& run) {
  for (int64_t first = 0; first < call.input.tokens; first += LinearScratch::kChunkTokens) {
    run(LinearCall{call.linear, call.input.slice(first, LinearScratch::kChunkTokens), call.output.from(first)});
  }
}

}  // namespace wd
