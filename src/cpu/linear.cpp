// The router's matmul. BF16 runs on the experts' inner loops, and one portable loop serves every other dtype.
#include <algorithm>
#include <array>

#include "cpu/elementwise.h"
#include "cpu/pool.h"
#include "cpu/portable.h"
#include "cpu/steps.h"

namespace wd::cpu {
namespace {

constexpr int kOutputsATask = 16;

float dot(const Slice& left, const Slice& right, int count) {
  Lanes lanes{};
  for (int first = 0; first < count; first += kOctet) {
#pragma GCC unroll 8
    for (int i = 0; i < kOctet; ++i) lanes[i] += left[first + i] * right[first + i];
  }
  return sum_of(lanes);
}

void multiply_any(const LinearStep& step, Span tokens, Span outputs, Dots& dots) {
  const int count = outputs.end - outputs.begin;
  std::array<Slice, kOutputsATask> weights;
  Slice x;
  for (int token = tokens.begin; token < tokens.end; ++token) dots[token - tokens.begin].fill(0);
  for (int column = 0; column < step.hidden; column += kSliceColumns) {
    const int width = std::min(kSliceColumns, step.hidden - column);
    for (int i = 0; i < count; ++i) load(step.weights, outputs.begin + i, column, Floats(weights[i]).first(width));
    for (int token = tokens.begin; token < tokens.end; ++token) {
      load(step.x, token, column, Floats(x).first(width));
      for (int i = 0; i < count; ++i) dots[token - tokens.begin][i] += dot(weights[i], x, width);
    }
  }
}

void multiply_bf16(const LinearStep& step, const Kernels& kernels, Span tokens, Span outputs, Dots& dots) {
  Matrix matrix{};
  matrix.rows = step.outputs;
  matrix.columns = step.hidden;
  matrix.weights = {step.weights.data, 0, step.weights.stride};
  Inputs storage;
  const std::span inputs(storage.data(), tokens.end - tokens.begin);
  for (int token = tokens.begin; auto& input : inputs) input = step.x.row<uint16_t>(token++);
  kernels.multiply({WD_FORMAT_BF16, matrix, 0, outputs, inputs}, dots);
}

}  // namespace

void run_linear(const LinearStep& step, const Kernels& kernels, int threads) {
  // All outputs go the same way, so that equal rows give equal logits.
  const bool is_bf16 = step.x.dtype == WD_BF16 && step.weights.dtype == WD_BF16 && step.outputs % kRowGroup == 0 &&
                       step.weights.stride <= INT32_MAX;
  const int across = ceil_div(step.outputs, kOutputsATask);
  parallel_for(threads, int64_t{across} * ceil_div(step.tokens, kMaxTileInputs), [&](int64_t task) {
    const Span tokens = tile_inputs(step.tokens, static_cast<int>(task / across));
    const int first = static_cast<int>(task % across) * kOutputsATask;
    const Span outputs{first, std::min(step.outputs, first + kOutputsATask)};
    Dots dots;
    is_bf16 ? multiply_bf16(step, kernels, tokens, outputs, dots) : multiply_any(step, tokens, outputs, dots);
    for (int token = tokens.begin; token < tokens.end; ++token) {
      for (int output = first; output < outputs.end; ++output) {
        step.store(token, output, dots[token - tokens.begin][output - first]);
      }
    }
  });
}

}  // namespace wd::cpu
