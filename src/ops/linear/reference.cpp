#include "ops/linear/reference.h"

#include <cmath>
#include <numeric>

#include "format/formats.h"

namespace wd {

using Vector = std::vector<double>;

Vector reference_product(wd_format format, const Matrix& matrix, int expert, const Vector& input) {
  Vector output(matrix.rows);
  with_codec(format, [&]<class Codec>(Codec) {
    for (int row = 0; row < matrix.rows; ++row) {
      double sum = matrix.bias_at(expert, row);
      for (int k = 0; k < matrix.columns; ++k) sum += weight_at<Codec>(matrix, expert, row, k) * input[k];
      output[row] = sum;
    }
  });
  return output;
}

Vector reference_sum(const Input& input, int64_t token) {
  Vector sum(input.width);
  for (int k = 0; k < input.width; ++k) {
    const float addend = input.addend.data == nullptr ? 0 : input.addend.load(token, k);
    sum[k] = std::fma(input.x_scale, input.x.load(token, k), addend);
  }
  return sum;
}

Vector reference_normed(const Input& input, int64_t token) {
  Vector values = reference_sum(input, token);
  if (input.gain.data == nullptr) return values;
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  const double root = std::sqrt(squares / input.width + input.epsilon);
  for (int k = 0; k < input.width; ++k) values[k] *= input.gain.load(0, k) / root;
  return values;
}

Vector reference_linear(const LinearCall& call, int64_t token) {
  const Linear& linear = call.linear;
  const Vector normed = reference_normed(call.input, token);
  Vector results;
  for (int i = 0; i < linear.count; ++i) {
    const Vector product = reference_product(linear.format, linear.matrices[i], 0, normed);
    results.insert(results.end(), product.begin(), product.end());
  }
  Vector y(linear.outputs());
  const size_t up = results.size() - y.size();
  for (size_t n = 0; n < y.size(); ++n) {
    const double result = linear.activated ? linear.activation(results[n], results[up + n]) : results[n];
    y[n] = call.output.residual_at(token, static_cast<int>(n)) + call.output.scale * result;
  }
  return y;
}

}  // namespace wd
