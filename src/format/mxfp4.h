#pragma once

#include "format/codec.h"

namespace wd {

// OCP microscaling: a power of two for each 32 weights.
struct Mxfp4 : FormatOf<WD_FORMAT_MXFP4, Codec<E2m1Element, 32, WD_E8M0>, 1, 32> {
  static constexpr const char* kName = "mxfp4";
};

}  // namespace wd
