#pragma once

#include "format/codec.h"

namespace wd {

// An E4M3 scale for each 16 weights, under one FP32 scale for the matrix.
struct Nvfp4 : FormatOf<WD_FORMAT_NVFP4, Codec<E2m1Element, 16, WD_E4M3>, 1, 16> {
  static constexpr const char* kName = "nvfp4";
  static constexpr bool kNeedsGlobalScale = true;
};

}  // namespace wd
