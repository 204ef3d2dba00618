#pragma once

#include "format/codec.h"

namespace wd {

// OCP microscaling: a power of two for each 32 weights.
struct Mxfp8 : FormatOf<WD_FORMAT_MXFP8, Codec<E4m3Element, 32, WD_E8M0>, 1, 32> {
  static constexpr const char* kName = "mxfp8";
};

}  // namespace wd
