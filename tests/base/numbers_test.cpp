#include "base/numbers.h"

#include <gtest/gtest.h>

#include <cmath>

namespace wd {
namespace {

// Each finite code comes back as itself, and the line between two neighbours falls midway, on the even one's side.
void expect_rounds_to_nearest(float (*decode)(uint16_t), uint16_t (*encode)(float), uint16_t infinity) {
  for (uint16_t code = 0; code + 1 < infinity; ++code) {
    const float value = decode(code);
    const float midway = value + (decode(code + 1) - value) / 2;
    ASSERT_EQ(encode(value), code);
    ASSERT_EQ(encode(-value), code | 0x8000);
    ASSERT_EQ(encode(std::nextafter(midway, 0.0F)), code);
    ASSERT_EQ(encode(midway), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(midway, INFINITY)), code + 1);
  }
}

TEST(Bf16, RoundsToNearestEven) { expect_rounds_to_nearest(bf16_to_float, float_to_bf16, 0x7f80); }
TEST(F16, RoundsToNearestEven) { expect_rounds_to_nearest(f16_to_float, float_to_f16, 0x7c00); }

TEST(F16, HasItsKnownValues) {
  EXPECT_EQ(f16_to_float(0x0001), 0x1p-24F);
  EXPECT_EQ(f16_to_float(0x3c00), 1);
  EXPECT_EQ(f16_to_float(0xfbff), -65504);
  EXPECT_EQ(f16_to_float(0x7c00), INFINITY);
}

TEST(SmallFloats, OverflowToInfinity) {
  EXPECT_EQ(float_to_f16(65519), 0x7bff);
  EXPECT_EQ(float_to_f16(65520), 0x7c00);
  EXPECT_EQ(float_to_bf16(float_from_bits(0xff7fffff)), 0xff80);
}

TEST(SmallFloats, KeepEveryNan) {
  for (const uint32_t bits : {0x7f800001U, 0x7fc00000U, 0xffffffffU}) {
    EXPECT_TRUE(std::isnan(bf16_to_float(float_to_bf16(float_from_bits(bits)))));
    EXPECT_TRUE(std::isnan(f16_to_float(float_to_f16(float_from_bits(bits)))));
  }
}

TEST(Integers, RoundUp) {
  EXPECT_EQ(ceil_div(0, 8), 0);
  EXPECT_EQ(ceil_div(9, 8), 2);
  EXPECT_EQ(round_up(16, 8), 16);
  EXPECT_EQ(round_up<int64_t>(0x100000001, 16), 0x100000010);
}

}  // namespace
}  // namespace wd
