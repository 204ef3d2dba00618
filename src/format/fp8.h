#pragma once

#include "format/codec.h"

namespace wd {

using Fp8Codec = Codec<E4m3Element, 128>;

struct Fp8Block : FormatOf<WD_FORMAT_FP8_BLOCK, Fp8Codec, 128, 128> {
  static constexpr const char* kName = "fp8";
};

struct Fp8Channel : FormatOf<WD_FORMAT_FP8_CHANNEL, Fp8Codec, 1, kWholeAxis> {
  static constexpr const char* kName = "fp8-channel";
};

struct Fp8Tensor : FormatOf<WD_FORMAT_FP8_TENSOR, Fp8Codec, kWholeAxis, kWholeAxis> {
  static constexpr const char* kName = "fp8-tensor";
};

}  // namespace wd
