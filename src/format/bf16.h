#pragma once

#include "format/codec.h"

namespace wd {

struct Bf16 : FormatOf<WD_FORMAT_BF16, Codec<Bf16Element, 0>, kWholeAxis, kWholeAxis> {
  static constexpr const char* kName = "bf16";
};

}  // namespace wd
