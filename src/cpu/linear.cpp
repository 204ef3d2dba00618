// The router's matmul. It is under a hundredth of a block's work, so one portable loop serves every dtype.
#include <algorithm>
#include <array>

#include "cpu/pool.h"
#include "cpu/portable.h"
#include "cpu/steps.h"
#include "ops/moe/block.h"

namespace wd::cpu {
namespace {

constexpr int kOutputsATask = 8;

void widen(const Rows& rows, int row, Span columns, Slice& slice) {
  const int count = columns.end - columns.begin;
  if (rows.dtype == WD_BF16 && count == kSliceColumns) {  // a fixed count, which compilers vectorise
    const uint16_t* codes = rows.row<uint16_t>(row) + columns.begin;
    for (int i = 0; i < kSliceColumns; ++i) slice[i] = bf16_to_float(codes[i]);
    return;
  }
  for (int i = 0; i < count; ++i) slice[i] = rows.load(row, columns.begin + i);
}

float dot(const Slice& left, const Slice& right, int count) {
  Lanes lanes{};
  for (int first = 0; first < count; first += kOctet) {
#pragma GCC unroll 8
    for (int i = 0; i < kOctet; ++i) lanes[i] += left[first + i] * right[first + i];
  }
  return sum_of(lanes);
}

void compute_outputs(const LinearStep& step, int first, int count) {
  std::array<std::array<float, kOutputsATask>, kMaxChunkTokens> sums{};
  std::array<Slice, kOutputsATask> weights;
  Slice x;
  for (int column = 0; column < step.hidden; column += kSliceColumns) {
    const Span columns{column, std::min(step.hidden, column + kSliceColumns)};
    for (int i = 0; i < count; ++i) widen(step.weights, first + i, columns, weights[i]);
    for (int token = 0; token < step.tokens; ++token) {
      widen(step.x, token, columns, x);
      for (int i = 0; i < count; ++i) sums[token][i] += dot(weights[i], x, columns.end - column);
    }
  }
  for (int token = 0; token < step.tokens; ++token) {
    for (int i = 0; i < count; ++i) step.store(token, first + i, sums[token][i]);
  }
}

}  // namespace

void run_linear(const LinearStep& step, int threads) {
  parallel_for(threads, ceil_div(step.outputs, kOutputsATask), [&](int64_t task) {
    const int first = static_cast<int>(task) * kOutputsATask;
    compute_outputs(step, first, std::min(kOutputsATask, step.outputs - first));
  });
}

}  // namespace wd::cpu
