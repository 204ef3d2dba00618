// This folder stands in for the CUDA back end in builds without the toolkit.
#pragma once

#include "base/error.h"

namespace wd::cuda {

[[noreturn]] inline void refuse() { fail(ErrorKind::kUnsupported, "this build of warpdecode has no CUDA back end"); }

}  // namespace wd::cuda
