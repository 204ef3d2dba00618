#include "base/unicode.h"

#include <gmock/gmock.h>

#include <string>

#include "base/error.h"

namespace wd {
namespace {

using namespace std::string_literals;

TEST(Unicode, ReadsTextHoweverItWasSaved) {
  for (const std::string& saved :
       {"xé😀"s, "\xef\xbb\xbfxé😀"s, "\xff\xfex\0\xe9\0\x3d\xd8\0\xde"s, "\xfe\xff\0x\0\xe9\xd8\x3d\xde\0"s}) {
    EXPECT_EQ(to_utf8(saved, "file"), "xé😀");
  }
  for (const std::string& empty : {""s, "\xef\xbb\xbf"s, "\xff\xfe"s, "\xfe\xff"s})
    EXPECT_EQ(to_utf8(empty, "file"), "");
  for (const std::string& kept : {"x"s, "xy"s, "xyz"s, "// \xe9\"\n"s, "text\0more"s}) {
    EXPECT_EQ(to_utf8(kept, "file"), kept);
  }
}

TEST(Unicode, NamesAFileThatIsCutInsideACharacter) {
  EXPECT_THAT([] { to_utf8("\xff\xfex\0\x3d\xd8"s, "notes"); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("notes: has half a character")));
}

}  // namespace
}  // namespace wd
