// A format is a name and a scale block over a codec. Kernels are compiled once for each codec, so formats that differ
// only in their block share them.
#pragma once

#include <warpdecode/warpdecode.h>

#include <type_traits>

#include "format/element.h"

namespace wd {

constexpr int kWholeAxis = 1 << 30;  // a block size that no matrix reaches
constexpr int kCallersGroup = 0;     // a block size given by wd_experts::group_size

// SpanColumns: a power of two that divides the width of every scale block; 0 for no scales.
// ScaleDtype: WD_DTYPE_DEFAULT where the caller chooses.
template <class ElementType, int SpanColumns, wd_dtype ScaleDtype = WD_DTYPE_DEFAULT, bool ZeroPoints = false>
struct Codec {
  using Element = ElementType;
  static constexpr int kSpan = SpanColumns;
  static constexpr bool kScaled = SpanColumns != 0;
  static constexpr wd_dtype kScaleDtype = ScaleDtype;
  static constexpr bool kZeroPoints = ZeroPoints;
  static constexpr bool kExceptions = std::is_same_v<Element, Packed12Element>;
};

template <wd_format Id, class CodecType, int BlockRows, int BlockColumns>
struct FormatOf {
  using Codec = CodecType;
  static constexpr wd_format kId = Id;
  static constexpr int kBlockRows = BlockRows;
  static constexpr int kBlockColumns = BlockColumns;
  static constexpr bool kNeedsGlobalScale = false;  // whether its quantiser makes one
};

}  // namespace wd
