#pragma once

#include "format/codec.h"

namespace wd {

// The layout of compressed-tensors. GPTQ and AWQ are converted to it at load.
struct Int4 : FormatOf<WD_FORMAT_INT4, Codec<Uint4Element, 32>, 1, kCallersGroup> {
  static constexpr const char* kName = "int4";
};

struct Int4ZeroPoint : FormatOf<WD_FORMAT_INT4_ZP, Codec<Uint4Element, 32, WD_DTYPE_DEFAULT, true>, 1, kCallersGroup> {
  static constexpr const char* kName = "int4-zp";
};

}  // namespace wd
