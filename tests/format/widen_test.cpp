#include "format/widen.h"

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstring>
#include <random>

namespace wd {
namespace {

using testing::NanSensitiveFloatEq;

float value_at(const Bf16Pairs& pairs, int position) {
  return position % 2 == 0 ? low_half(pairs.pair[position / 2]) : high_half(pairs.pair[position / 2]);
}

// Widens random octets, and expects each weight beside the activation of its own column.
template <class Element, class Expected>
void expect_widening(uint32_t operand, int octets, const Expected& expected) {
  Bf16Pairs columns{};
  for (int k = 0; k < 8; ++k) columns.pair[k / 2] |= uint32_t{float_to_bf16(static_cast<float>(k))} << (k % 2 * 16);
  columns = in_widened_order<Element>(columns);
  std::mt19937 random(operand);
  for (int i = 0; i < octets; ++i) {
    uint32_t words[Widen<Element>::kWords];
    for (uint32_t& word : words) word = random();
    std::array<uint8_t, sizeof words> bytes{};
    std::memcpy(bytes.data(), words, sizeof words);
    const Bf16Pairs weights = Widen<Element>::octet(words, operand);
    for (int position = 0; position < 8; ++position) {
      const uint32_t code = code_at<Element>(bytes.data(), static_cast<int>(value_at(columns, position)));
      ASSERT_THAT(value_at(weights, position), NanSensitiveFloatEq(expected(code))) << "code " << code;
    }
  }
}

TEST(Widen, AColumnsPlaceIsWhereTheOrderPutsIt) {
  const Bf16Pairs ordered = in_widened_order<E2m1Element>({{0x00010000, 0x00030002, 0x00050004, 0x00070006}});
  for (uint32_t column = 0; column < 24; ++column) {
    const uint32_t place = widened_place(4, column);
    EXPECT_EQ(place / 8, column / 8);
    EXPECT_EQ(ordered.pair[place % 8 / 2] >> place % 2 * 16 & 0xffffU, column % 8);
    EXPECT_EQ(widened_place(8, column), column);
  }
}

TEST(Widen, E4m3IsExactExceptForNan) {
  expect_widening<E4m3Element>(Widen<E4m3Element>::kOperand, 2000, [](uint32_t code) {
    if ((code & 0x7fU) == 0x7fU) return code == 0x7fU ? 480.0F : -480.0F;
    return E4m3Element::decode(code);
  });
}

TEST(Widen, TheWatchSeesNanCodesAndNoOthers) {
  for (uint32_t code = 0; code < 256; ++code) {
    for (int byte = 0; byte < 8; ++byte) {
      std::array<uint8_t, 8> bytes{};
      bytes.fill(0xfe);
      bytes[byte] = static_cast<uint8_t>(code);
      uint32_t words[2];
      std::memcpy(words, bytes.data(), sizeof words);
      NanWatch<E4m3Element> watch;
      watch.look_at(words);
      Bf16Pairs weights{};
      watch.spoil(weights);
      ASSERT_EQ(std::isnan(value_at(weights, 0)), code == 0x7f || code == 0xff) << "code " << code;
    }
  }
}

TEST(Widen, Packed12IsExactForEveryCodeAtEveryPlace) {
  for (uint32_t index = 0; index < 4096 * 8; ++index) {
    const uint32_t code = (index >> 14 << 15) | (index >> 3 & 0x7ffU);
    const int place = static_cast<int>(index % 8);
    uint32_t pairs[4] = {};
    pairs[place / 2] = code << (place % 2 * 16);
    uint32_t words[3];
    for (int i = 0; i < 3; ++i) words[i] = Packed12Element::word(pairs, i);
    const Bf16Pairs weights = Widen<Packed12Element>::octet(words, Widen<Packed12Element>::kOperand);
    for (int k = 0; k < 8; ++k) {
      ASSERT_EQ(bits_of(value_at(weights, k)), k == place ? bits_of(Packed12Element::decode(code)) : 0) << code;
    }
  }
}

TEST(Widen, E2m1IsExact) { expect_widening<E2m1Element>(Widen<E2m1Element>::kOperand, 200, E2m1Element::decode); }

TEST(Widen, E2m1CarriesEveryE4m3ScaleExactly) {
  using Widener = Widen<E2m1Element>;
  for (uint32_t scale = 0; scale < 256; ++scale) {
    expect_widening<E2m1Element>(
        doubled_half(Widener::operands_with_scales(scale << 16 | 0xffU), 1), 30,
        [&](uint32_t code) { return E2m1Element::decode(code) * E4m3Element::decode(scale) / Widener::kShrink; });
    EXPECT_EQ(doubled_half(Widener::operands_with_scales(scale | 0xff0000U), 0),
              doubled_half(Widener::operands_with_scales(scale << 16), 1));
  }
}

TEST(Widen, Uint4TakesOffEveryZeroPoint) {
  EXPECT_EQ(Widen<Uint4Element>::kOperand, Widen<Uint4Element>::operands_with_zero_points(0x00080008U));
  for (uint32_t zero = 0; zero < 16; ++zero) {
    expect_widening<Uint4Element>(Widen<Uint4Element>::operands_with_zero_points(zero * 0x00010001U), 30,
                                  [&](uint32_t code) { return static_cast<float>(code) - static_cast<float>(zero); });
  }
}

}  // namespace
}  // namespace wd
