#pragma once

#include "forge/judge/device.h"
#include "forge/problem/problem.h"

namespace wd::forge {

// The shipped template for a GEMM, a row norm or elementwise work, with the problem's formula written into it.
// Throws wd::Error, saying why, if none fits.
Solution builtin_template(const Definition& definition, Device device);

}  // namespace wd::forge
