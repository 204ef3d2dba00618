#include "ops/linear/validate.h"

#include <array>

#include "base/error.h"
#include "ops/moe/validate.h"
#include "ops/tensors.h"

namespace wd {
namespace {

Input checked_input(const wd_input* pointer) {
  const wd_input given = read_sized(pointer, "input");
  require_range(given.tokens, 0, kMaxTokens, {"input", "tokens"});
  require_width(given.width, {"input", "width"});
  Input input{};
  input.tokens = given.tokens;
  input.width = given.width;
  input.x_scale = checked_factor(given.x_scale, {"input", "x_scale"});
  input.epsilon = checked_epsilon(given.epsilon, {"input", "epsilon"});
  if (given.tokens == 0) return input;
  input.x = checked_vectors(given.x, given.x_stride, given.width, {"input", "x"}, "x_stride");
  input.addend = optional_vectors(given.addend, given.addend_stride, given.width, {"input", "addend"}, "addend_stride");
  input.gain = optional_vectors(given.gain, 0, given.width, {"input", "gain"}, "");
  input.sum = optional_vectors(given.sum, given.sum_stride, given.width, {"input", "sum"}, "sum_stride");
  input.normed = optional_vectors(given.normed, given.normed_stride, given.width, {"input", "normed"}, "normed_stride");
  return input;
}

void add_activation(Linear& linear, const wd_linear& given) {
  linear.activated = true;
  linear.activation = checked_activation(given.activation, given.alpha, given.beta, given.limit, "linear");
  require(linear.count == (linear.gated() ? 2 : 1), "linear.activation takes {}, not {}",
          linear.gated() ? "two matrices" : "one matrix", linear.count);
  if (!linear.gated()) return;
  require(given.first_rows == given.second_rows, "linear.first_rows is {}, but an activation's second_rows is {}",
          given.first_rows, given.second_rows);
  require_multiple(given.first_rows, 8, {"linear", "first_rows"});
  require(linear.matrices[0].scale_dtype == linear.matrices[1].scale_dtype,
          "linear.first.scale_dtype and linear.second.scale_dtype differ");
}

Linear checked_linear(const wd_linear* pointer, int width) {
  const wd_linear given = read_sized(pointer, "linear");
  const FormatInfo& format = format_info(given.format);
  require(given.third == nullptr || given.second != nullptr, "linear.third is set, but linear.second is null");
  const std::array matrices{given.first, given.second, given.third};
  const std::array rows{given.first_rows, given.second_rows, given.third_rows};
  constexpr std::array kRowNames{"first_rows", "second_rows", "third_rows"};

  Linear linear{};
  linear.format = format.id;
  linear.read_early = given.read_early != 0;
  for (int i = 0; i < kMaxMatrices; ++i) {
    if (i > 0 && matrices[i] == nullptr) {
      require(rows[i] == 0, "linear.{} is {}, but {} is null", kRowNames[i], rows[i], kMatrixNames[i]);
      continue;
    }
    require_range(rows[i], 1, WD_MAX_WIDTH, {"linear", kRowNames[i]});
    if (read_sized(matrices[i], kMatrixNames[i]).shard_offset != 0) {
      fail(ErrorKind::kUnsupported, "{}.shard_offset is set; a dense matrix starts at a scale block", kMatrixNames[i]);
    }
    linear.matrices[linear.count++] =
        checked_matrix(matrices[i], {format, given.group_size, rows[i], width, NeuronAxis::kRows}, kMatrixNames[i]);
  }
  if (given.activated != 0) add_activation(linear, given);
  return linear;
}

// Every block of a kernel reads the whole input, so nothing may be written over it.
void check_overlaps(const Input& input, const Output& output, int outputs) {
  const auto of_input = [&](const Rows& rows, const char* name) {
    return Footprint{rows, input.tokens, input.width, {"input", name}};
  };
  const bool in_place = output.residual.data == output.y.data && output.residual.stride == output.y.stride;
  require_apart({of_input(input.sum, "sum"),
                 of_input(input.normed, "normed"),
                 {output.y, input.tokens, outputs, {"output", "y"}}},
                {of_input(input.x, "x"),
                 of_input(input.addend, "addend"),
                 {input.gain, 1, input.width, {"input", "gain"}},
                 {in_place ? Rows{} : output.residual, input.tokens, outputs, {"output", "residual"}}});
}

}  // namespace

Input checked_norm_call(const wd_input* input) {
  const Input checked = checked_input(input);
  require(checked.tokens == 0 || checked.normed.data != nullptr, "input.normed is null");
  check_overlaps(checked, {}, 0);
  return checked;
}

LinearCall checked_linear_call(const wd_linear* linear, const wd_input* input, const wd_output* output) {
  LinearCall call{};
  call.input = checked_input(input);
  call.linear = checked_linear(linear, call.input.width);
  const wd_output given = read_sized(output, "output");
  const wd_dtype dtype = bf16_by_default(given.y_dtype, {"output", "y_dtype"});
  call.output.scale = checked_factor(given.scale, {"output", "scale"});
  if (call.input.tokens == 0) return call;
  const int outputs = call.linear.outputs();
  call.output.y = checked_rows(given.y, given.y_stride, dtype, outputs, {"output", "y"}, "y_stride");
  if (given.residual != nullptr) {
    call.output.residual =
        checked_rows(given.residual, given.residual_stride, dtype, outputs, {"output", "residual"}, "residual_stride");
  }
  check_overlaps(call.input, call.output, outputs);
  return call;
}

}  // namespace wd
