#pragma once

#include "forge/judge/device.h"
#include "forge/problem/json.h"
#include "forge/problem/problem.h"

namespace wd::forge {

// The shipped template for a GEMM, a row norm or elementwise work, with the formula of a Tracer's trace written into
// it. Throws wd::Error, saying why, if none fits.
Solution builtin_template(const Definition& definition, const Field& trace, Device device);

}  // namespace wd::forge
