#include "format/formats.h"

#include <array>
#include <bit>

#include "base/error.h"

namespace wd {
namespace {

constexpr int kDefaultGroup = 128;

template <class Format>
constexpr FormatInfo info_of(Format /*format*/) {
  using FormatCodec = typename Format::Codec;
  return {.id = Format::kId,
          .name = Format::kName,
          .bits = FormatCodec::Element::kBits,
          .span = FormatCodec::kSpan,
          .block_rows = Format::kBlockRows,
          .block_columns = Format::kBlockColumns,
          .scale_dtype = FormatCodec::kScaleDtype,
          .zero_points = FormatCodec::kZeroPoints,
          .needs_global_scale = Format::kNeedsGlobalScale,
          .exceptions = FormatCodec::kExceptions,
          .column_multiple = FormatCodec::kExceptions ? Packed12Element::kStep : 8};
}

constexpr auto kInfos = std::apply([](auto... format) { return std::array{info_of(format)...}; }, Formats{});

}  // namespace

std::span<const FormatInfo> all_formats() { return kInfos; }

std::string format_names() {
  std::string names;
  for (const FormatInfo& format : kInfos) names.append(names.empty() ? "" : ", ").append(format.name);
  return names;
}

const FormatInfo& format_info(int32_t id) {
  for (const FormatInfo& format : kInfos) {
    if (static_cast<int32_t>(format.id) == id) return format;
  }
  fail(ErrorKind::kUnsupported, "format {} is unknown", id);
}

const FormatInfo& format_named(std::string_view name) {
  for (const FormatInfo& format : kInfos) {
    if (name == format.name) return format;
  }
  fail(ErrorKind::kUnsupported, "format '{}' is unknown; the formats are {}", name, format_names());
}

int block_columns(const FormatInfo& format, int32_t group_size) {
  if (format.block_columns != kCallersGroup) return format.block_columns;
  if (group_size == 0) return kDefaultGroup;
  if (group_size == -1) return kWholeAxis;
  require(group_size >= format.span && std::has_single_bit(static_cast<uint32_t>(group_size)),
          "group_size is {}; {} needs a power of two from {}, or -1", group_size, format.name, format.span);
  return group_size;
}

}  // namespace wd
