#include "base/fast_divisor.h"

#include <gtest/gtest.h>

#include <climits>
#include <random>

namespace wd {
namespace {

TEST(FastDivisor, AgreesWithDivision) {
  std::mt19937 random(1);
  for (int i = 0; i < 5000; ++i) {
    const int divisor = i < 2000 ? i + 1 : static_cast<int>(random() >> (2 + i % 20)) + 1;
    const FastDivisor fast = FastDivisor::of(divisor);
    const int last_multiple = INT_MAX / divisor * divisor;
    for (const int value :
         {0, divisor - 1, divisor, last_multiple - 1, last_multiple, INT_MAX, static_cast<int>(random() / 2)}) {
      ASSERT_EQ(fast.divide(value), value / divisor) << value << " / " << divisor;
    }
  }
}

TEST(SmallDivisor, AgreesWithDivisionUpToItsLimit) {
  for (int divisor = 1; divisor <= 2048; ++divisor) {
    const int last_multiple = INT_MAX / divisor / divisor * divisor;
    for (const int value : {0, divisor - 1, divisor, last_multiple - 1, last_multiple}) {
      ASSERT_EQ(SmallDivisor(divisor).divide(value), value / divisor) << value << " / " << divisor;
    }
  }
}

}  // namespace
}  // namespace wd
