// Dense projections, on the experts' inner loops. A task owns some rows of one matrix, for every token of a chunk.
#include <algorithm>
#include <array>
#include <cmath>

#include "cpu/kernels.h"
#include "cpu/pool.h"
#include "cpu/step.h"

namespace wd::cpu {
namespace {

constexpr int kTaskRows = 64;

// Writes the token's gained sum, which may go where its normed one does, and returns the norm's factor.
float prepare_token(const Input& input, int64_t token, uint16_t* gained) {
  double squares = 0;
  for (int k = 0; k < input.width; ++k) {
    const float addend = input.addend.data == nullptr ? 0 : input.addend.load(token, k);
    const float sum = round_to(std::fma(input.x_scale, input.x.load(token, k), addend), WD_BF16);
    if (input.sum.data != nullptr) input.sum.store(token, k, sum);
    squares += double{sum} * sum;
    gained[k] = float_to_bf16(input.gain.data == nullptr ? sum : sum * input.gain.load(0, k));
  }
  const float factor =
      input.gain.data == nullptr ? 1 : static_cast<float>(1 / std::sqrt(squares / input.width + input.epsilon));
  for (int k = 0; k < input.width && input.normed.data != nullptr; ++k) {
    input.normed.store(token, k, bf16_to_float(gained[k]) * factor);
  }
  return factor;
}

struct Chunk {
  const LinearCall& call;
  const LinearScratch& scratch;
  const Kernels& kernels;

  // `rows` are of one matrix, or of both gate and up.
  void compute(int matrix, Span rows, int first_token) const {
    const Linear& linear = call.linear;
    const auto tokens = static_cast<size_t>(std::min<int64_t>(call.input.tokens - first_token, kMaxTileInputs));
    std::array<const uint16_t*, kMaxTileInputs> inputs;
    for (size_t i = 0; i < tokens; ++i) inputs[i] = scratch.gained.row<uint16_t>(first_token + static_cast<int>(i));
    const Matrix& low = linear.matrices[matrix];
    const Matrix& high = linear.matrices[linear.gated() ? 1 : matrix];
    Dots low_dots;
    Dots high_dots;
    kernels.multiply({linear.format, low, 0, rows, {inputs.data(), tokens}}, low_dots);
    if (linear.gated()) kernels.multiply({linear.format, high, 0, rows, {inputs.data(), tokens}}, high_dots);
    for (size_t i = 0; i < tokens; ++i) {
      const int token = first_token + static_cast<int>(i);
      const float factor = scratch.factors[token];
      for (int row = rows.begin; row < rows.end; ++row) {
        float result = low.finish(0, row, low_dots[i][row - rows.begin], factor);
        if (linear.activated) {
          const float up = linear.gated() ? high.finish(0, row, high_dots[i][row - rows.begin], factor) : result;
          result = linear.activation(result, up);
        }
        const int column = linear.first_output(matrix) + row;
        call.output.y.store(token, column, std::fma(call.output.scale, result, call.output.residual_at(token, column)));
      }
    }
  }
};

void project(const LinearCall& call, const LinearScratch& scratch, const Kernels& kernels, int matrix, int threads) {
  // The vector loops take whole groups of rows, so the last task gives the rest to the portable ones.
  const int rows = call.linear.matrices[matrix].rows;
  const int grouped = rows / kRowGroup * kRowGroup;
  const int tasks = ceil_div(grouped, kTaskRows);
  const Kernels portable = portable_kernels();
  parallel_for(threads, tasks + (grouped < rows ? 1 : 0), [&](int64_t task) {
    const int first = static_cast<int>(task) * kTaskRows;
    const Span span = task < tasks ? Span{first, std::min(grouped, first + kTaskRows)} : Span{grouped, rows};
    const Chunk chunk{call, scratch, task < tasks ? kernels : portable};
    for (int token = 0; token < call.input.tokens; token += kMaxTileInputs) chunk.compute(matrix, span, token);
  });
}

}  // namespace

void run(const wd_context& context, const Input& input) {
  parallel_for(context.threads, input.tokens,
               [&](int64_t token) { prepare_token(input, token, input.normed.row<uint16_t>(token)); });
}

void run(const wd_context& context, const LinearCall& call) {
  const Kernels kernels = choose_kernels(uses_simd(context), call.linear.format);
  const LinearScratch scratch = LinearScratch::in(context.workspace, call.input.width);
  for_each_chunk(call, [&](const LinearCall& chunk) {
    parallel_for(context.threads, chunk.input.tokens, [&](int64_t token) {
      scratch.factors[token] = prepare_token(chunk.input, token, scratch.gained.row<uint16_t>(token));
    });
    const int matrices = chunk.linear.activated ? 1 : chunk.linear.count;
    for (int matrix = 0; matrix < matrices; ++matrix) project(chunk, scratch, kernels, matrix, context.threads);
  });
}

}  // namespace wd::cpu
