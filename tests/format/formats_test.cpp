#include "format/formats.h"

#include <gmock/gmock.h>

#include <bit>

#include "base/error.h"

namespace wd {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// wd_format_name() is null past the last format, so callers count up from zero.
TEST(Formats, AreNumberedFromZeroAndFoundByIdAndName) {
  int id = 0;
  for (const FormatInfo& format : all_formats()) {
    EXPECT_EQ(&format_info(id++), &format);
    EXPECT_EQ(&format_named(format.name), &format);
  }
}

// Kernels find a scale by shifting, and take one scale for a whole span.
TEST(Formats, HaveBlocksThatArePowersOfTwoAndWholeSpans) {
  for (const FormatInfo& format : all_formats()) {
    const int columns = block_columns(format, 0);
    EXPECT_TRUE(std::has_single_bit(static_cast<uint32_t>(format.block_rows))) << format.name;
    EXPECT_TRUE(std::has_single_bit(static_cast<uint32_t>(columns))) << format.name;
    EXPECT_GE(columns, format.span) << format.name;
  }
}

TEST(Formats, RefuseWhatTheyDoNotKnow) {
  EXPECT_THAT([] { format_named("int3"); },
              ThrowsMessage<Error>(HasSubstr("'int3' is unknown; the formats are bf16, ")));
  EXPECT_THAT([] { format_info(-1); }, ThrowsMessage<Error>(HasSubstr("format -1")));
  for (const int group : {16, 48, -2}) {
    EXPECT_THAT([&] { block_columns(format_named("int4"), group); }, ThrowsMessage<Error>(HasSubstr("group_size")));
  }
}

}  // namespace
}  // namespace wd
