// The one list of formats. It drives dispatch, names, help text and tests.
#pragma once

#include <warpdecode/warpdecode.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <tuple>

#include "format/bf16.h"
#include "format/bf16_packed.h"
#include "format/fp8.h"
#include "format/int4.h"
#include "format/mxfp4.h"
#include "format/mxfp8.h"
#include "format/nvfp4.h"

namespace wd {

using Formats = std::tuple<Bf16, Mxfp8, Fp8Block, Fp8Channel, Fp8Tensor, Mxfp4, Nvfp4, Int4, Int4ZeroPoint, Bf16Packed>;

// Calls visit(Format{}) for the format with this id.
template <class Visitor>
void with_format(wd_format id, const Visitor& visit) {
  std::apply([&](auto... format) { ((format.kId == id ? visit(format) : void()), ...); }, Formats{});
}

// Calls visit(Codec{}): one instantiation serves all formats of a codec.
template <class Visitor>
void with_codec(wd_format id, const Visitor& visit) {
  with_format(id, [&]<class Format>(Format) { visit(typename Format::Codec{}); });
}

// The same for code that serves only what checkpoints store, which leaves out packed BF16.
template <class Visitor>
void with_checkpoint_codec(wd_format id, const Visitor& visit) {
  with_codec(id, [&]<class Codec>(Codec codec) {
    if constexpr (!Codec::kExceptions) visit(codec);
  });
}

// A format's constants, for code that is not a template.
struct FormatInfo {
  wd_format id;
  const char* name;
  int bits;
  int span;  // 0 for no scales
  int block_rows;
  int block_columns;
  wd_dtype scale_dtype;  // WD_DTYPE_DEFAULT where the caller chooses
  bool zero_points;
  bool needs_global_scale;
  bool exceptions;
  int column_multiple;
};

std::span<const FormatInfo> all_formats();
std::string format_names();  // "bf16, mxfp8, ..."

// These throw on a value that names no format, or no valid group size.
const FormatInfo& format_info(int32_t id);
const FormatInfo& format_named(std::string_view name);
int block_columns(const FormatInfo& format, int32_t group_size);

}  // namespace wd
