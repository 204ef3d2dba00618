// Work on runs of floats, before and after the dot products. A value's bits do not depend on its place in the run.
#pragma once

#include <span>

#include "format/quantize.h"
#include "ops/moe/views.h"

namespace wd::cpu {

using Floats = std::span<float>;

// From `column` on, in BF16, F16 or F32.
void load(const Rows& rows, int64_t index, int column, Floats values);
void store(const Rows& rows, int64_t index, int column, Floats values);

// sums += weight * values
void add_scaled(float weight, Floats values, float* sums);

// values = scale * values + addends, rounded once. Null stands for zeros.
void scale_and_add(float scale, Floats values, const float* addends);

// Gives the dot products of the rows from `first_row` their global scale, the input's weight and the bias.
void finish(const Matrix& matrix, int expert, int first_row, float weight, Floats dots);

// The results replace `up`. An activation without a gate does not read it.
void activate(const Activation& activation, const float* gate, Floats up);

}  // namespace wd::cpu
