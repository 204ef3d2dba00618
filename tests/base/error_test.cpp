#include "base/error.h"

#include <gtest/gtest.h>

namespace wd {
namespace {

template <class Body>
Error error_of(const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    return error;
  }
  throw std::logic_error("nothing was thrown");
}

TEST(Fail, CarriesItsKindAndMessage) {
  const Error error = error_of([] { fail(ErrorKind::kBadFile, "{} has {} bytes, {:.1f}% short", "a{}.bin", 3, 2.25); });
  EXPECT_EQ(error.kind(), ErrorKind::kBadFile);
  EXPECT_STREQ(error.what(), "a{}.bin has 3 bytes, 2.2% short");
}

TEST(Require, ThrowsOnlyWhenItsConditionFails) {
  EXPECT_NO_THROW(require(true, "top_k is {}", 0));
  EXPECT_EQ(error_of([] { require(false, "top_k is {}", 0); }).kind(), ErrorKind::kInvalidArgument);
}

}  // namespace
}  // namespace wd
