// The arguments that the calls of quantize.h share.
#pragma once

#include <warpdecode/quantize.h>

#include <algorithm>
#include <cstring>

#include "format/quantize.h"
#include "ops/arguments.h"

namespace wd {

wd_matrices checked_matrices(const wd_matrices* pointer);
wd_layout layout_of(const wd_matrices& matrices, int32_t scale_dtype);
Plane checked_dense(const wd_dense* pointer, const wd_matrices& matrices, const char* name);

// For all experts. The caller adds the dense side.
QuantizeJob job_for(const wd_matrices& matrices, const wd_projection* projection, const char* name);

}  // namespace wd
