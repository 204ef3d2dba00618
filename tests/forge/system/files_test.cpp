#include "forge/system/files.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "forge/system/channel.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

using namespace std::string_literals;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(Sha256, MatchesThePublishedVectors) {
  EXPECT_EQ(sha256(""), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(sha256("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  EXPECT_EQ(sha256(std::string(1000000, 'a')), "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
}

TEST(Files, TextReadsTheSameHoweverItWasSaved) {
  const TempDir folder;
  const fs::path path = folder.path() / "new/folder/file";
  for (const std::string& saved : {"\xef\xbb\xbfx\r\né😀"s, "x\ré😀"s, "\xff\xfex\0\r\0\n\0\xe9\0\x3d\xd8\0\xde"s,
                                   "\xfe\xff\0x\0\n\0\xe9\xd8\x3d\xde\0"s}) {
    write_file(path, saved);
    EXPECT_EQ(read_file(path), saved);
    EXPECT_EQ(read_text(path), "x\né😀");
  }
}

TEST(Files, ErrorsNameTheFileAndTheCause) {
  const TempDir folder;
  write_file(folder.path() / "long", "12345");
  EXPECT_THAT([&] { read_file(folder.path() / "gone"); }, ThrowsMessage<Error>(HasSubstr("gone: No such file")));
  EXPECT_THAT([&] { read_file(folder.path()); }, ThrowsMessage<Error>(HasSubstr("not a regular file")));
  EXPECT_THAT([&] { read_file(folder.path() / "long", 4); }, ThrowsMessage<Error>(HasSubstr("over the limit of 4")));
}

TEST(Files, ATemporaryFolderGoesEvenIfLocked) {
  fs::path path;
  {
    const TempDir folder;
    path = folder.path();
    write_file(path / "locked/file", "");
    fs::permissions(path / "locked", fs::perms::none);
  }
  EXPECT_FALSE(fs::exists(path));
}

TEST(Text, AShellWordIsQuotedOnlyWhereItMustBe) {
  EXPECT_EQ(shell_quoted("runs/a-1.x"), "runs/a-1.x");
  EXPECT_EQ(shell_quoted("it's $x"), R"('it'\''s $x')");
}

TEST(Text, ControlCharactersAreHidden) { EXPECT_EQ(printable("a\x1b[2J\r\n\té"), "a?[2J?\n\té"); }

TEST(Channel, CarriesBytesAndADescriptor) {
  auto [near, far_end] = Channel::open();
  Channel far(std::move(far_end));
  ASSERT_TRUE(near.send("a\0b"s, STDERR_FILENO) && near.send(""));
  const Message first = far.receive(3).value();
  EXPECT_EQ(first.bytes, "a\0b"s);
  EXPECT_GT(first.attached.get(), STDERR_FILENO);
  EXPECT_EQ(far.receive(3).value().attached.get(), -1);
}

TEST(Channel, SaysWhyNothingCame) {
  auto [near, far_end] = Channel::open();
  Channel far(std::move(far_end));
  EXPECT_FALSE(far.receive(3, after(0.001)));
  EXPECT_EQ(far.fault(), Channel::Fault::kTimedOut);
  near.send("1234");
  EXPECT_FALSE(far.receive(3));
  EXPECT_EQ(far.fault(), Channel::Fault::kTooLong);
  near = {};
  EXPECT_FALSE(far.send("x"));
  EXPECT_EQ(far.fault(), Channel::Fault::kClosed);
}

}  // namespace
}  // namespace wd::forge
