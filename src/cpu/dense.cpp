// Dense projections, on the experts' inner loops. A task owns some rows of one matrix, for every token of a chunk.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "cpu/elementwise.h"
#include "cpu/kernels.h"
#include "cpu/pool.h"
#include "cpu/portable.h"
#include "cpu/schedule.h"
#include "cpu/step.h"

namespace wd::cpu {
namespace {

constexpr int kTaskRows = 64;

// Calls visit(column, sums, gained) for each slice of a token. Neither is rounded.
template <class Visit>
void for_each_slice(const Input& input, int64_t token, const Visit& visit) {
  Slice sum_storage;
  Slice other_storage{};
  for (int column = 0; column < input.width; column += kSliceColumns) {
    const size_t count = std::min(kSliceColumns, input.width - column);
    const Floats sums(sum_storage.data(), count);
    const Floats others(other_storage.data(), count);
    load(input.x, token, column, sums);
    if (input.addend.data != nullptr) load(input.addend, token, column, others);
    scale_and_add(input.x_scale, sums, input.addend.data == nullptr ? nullptr : others.data());
    if (input.gain.data != nullptr) {
      load(input.gain, 0, column, others);
      for (size_t first = 0; first < count; first += kOctet) {
        for (int i = 0; i < kOctet; ++i) others[first + i] *= sums[first + i];
      }
    }
    visit(column, sums, input.gain.data == nullptr ? sums : others);
  }
}

// Writes the token's outputs, and its gained sum where there are rows for it. Returns the norm's factor.
float prepare_token(const Input& input, int64_t token, const Rows& gained_rows) {
  std::array<double, kOctet> squares{};
  for_each_slice(input, token, [&](int column, Floats sums, Floats gained) {
    if (input.sum.data != nullptr) store(input.sum, token, column, sums);
    if (gained_rows.data != nullptr) store(gained_rows, token, column, gained);
    for (size_t first = 0; first < sums.size() && input.gain.data != nullptr; first += kOctet) {
      for (int i = 0; i < kOctet; ++i) squares[i] += double{sums[first + i]} * sums[first + i];
    }
  });
  const double mean_square = std::accumulate(squares.begin(), squares.end(), 0.0) / input.width;
  const float factor = input.gain.data == nullptr ? 1 : static_cast<float>(1 / std::sqrt(mean_square + input.epsilon));
  if (input.normed.data == nullptr) return factor;
  for_each_slice(input, token, [&](int column, Floats /*sums*/, Floats gained) {
    for (float& value : gained) value *= factor;
    store(input.normed, token, column, gained);
  });
  return factor;
}

struct Chunk {
  const LinearCall& call;
  const LinearScratch& scratch;
  const Kernels& kernels;

  // `rows` are of one matrix, or of both gate and up.
  void compute(int matrix, Span rows, Span tokens) const {
    const Linear& linear = call.linear;
    const Output& output = call.output;
    const size_t height = rows.end - rows.begin;
    Inputs storage;
    const std::span inputs(storage.data(), tokens.end - tokens.begin);
    for (int token = tokens.begin; auto& input : inputs) input = scratch.gained.row<uint16_t>(token++);
    const Matrix& gate = linear.matrices[0];
    const Matrix& last = linear.matrices[linear.gated() ? 1 : matrix];
    Dots gates;
    Dots dots;
    if (linear.gated()) kernels.multiply({linear.format, gate, 0, rows, inputs, &last}, gates);
    kernels.multiply({linear.format, last, 0, rows, inputs}, dots);
    const int column = linear.first_output(matrix) + rows.begin;
    for (int token = tokens.begin, i = 0; token < tokens.end; ++token, ++i) {
      const Floats values(dots[i].data(), height);
      const Floats others(gates[i].data(), height);
      if (linear.gated()) finish(gate, 0, rows.begin, scratch.factors[token], others);
      finish(last, 0, rows.begin, scratch.factors[token], values);
      if (linear.activated) activate(linear.activation, others.data(), values);
      if (output.residual.data != nullptr) load(output.residual, token, column, others);
      scale_and_add(output.scale, values, output.residual.data == nullptr ? nullptr : others.data());
      store(output.y, token, column, values);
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
    const auto tokens = static_cast<int>(call.input.tokens);
    for (int tile = 0; tile * kMaxTileInputs < tokens; ++tile) chunk.compute(matrix, span, tile_inputs(tokens, tile));
  });
}

}  // namespace

void run(const wd_context& context, const Input& input) {
  parallel_for(context.threads, input.tokens, [&](int64_t token) { prepare_token(input, token, {}); });
}

void run(const wd_context& context, const LinearCall& call) {
  const Kernels kernels = choose_kernels(instruction_set(context), call.linear.format);
  const LinearScratch scratch = LinearScratch::in(context.workspace, call.input.width);
  for_each_chunk(call, [&](const LinearCall& chunk) {
    parallel_for(context.threads, chunk.input.tokens,
                 [&](int64_t token) { scratch.factors[token] = prepare_token(chunk.input, token, scratch.gained); });
    const int matrices = chunk.linear.activated ? 1 : chunk.linear.count;
    for (int matrix = 0; matrix < matrices; ++matrix) project(chunk, scratch, kernels, matrix, context.threads);
  });
}

}  // namespace wd::cpu
