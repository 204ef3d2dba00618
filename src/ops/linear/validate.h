// From the public structs to checked views. Each function throws an Error that names the field at fault.
#pragma once

#include <warpdecode/step.h>

#include "ops/linear/views.h"

namespace wd {

// What messages call the matrices.
constexpr const char* kMatrixNames[kMaxMatrices] = {"linear.first", "linear.second", "linear.third"};

// With no tokens, these read no tensor of the input or the output.
Input checked_norm_call(const wd_input* input);
LinearCall checked_linear_call(const wd_linear* linear, const wd_input* input, const wd_output* output);

}  // namespace wd
