// The float64 oracle of a dense projection. Only the sum is rounded, to FP32. All tensors are host memory.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/linear/views.h"

namespace wd {

// The dequantised weights of one expert times `input`, plus its bias.
std::vector<double> reference_product(wd_format format, const Matrix& matrix, int expert,
                                      const std::vector<double>& input);

// Each gives one token's row.
std::vector<double> reference_sum(const Input& input, int64_t token);
std::vector<double> reference_normed(const Input& input, int64_t token);
std::vector<double> reference_linear(const LinearCall& call, int64_t token);

}  // namespace wd
