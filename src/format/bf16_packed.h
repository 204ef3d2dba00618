#pragma once

#include "format/codec.h"

namespace wd {

// BF16 without loss in about 12 bits: codes under a power of two for each row, and a list of the weights that have no
// code (exceptions.h). K is a multiple of Packed12Element::kStep.
struct Bf16Packed : FormatOf<WD_FORMAT_BF16_PACKED, Codec<Packed12Element, 128, WD_E8M0>, 1, kWholeAxis> {
  static constexpr const char* kName = "bf16-packed";
};

}  // namespace wd
