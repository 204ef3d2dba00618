#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "format/quantize_codes.h"
#include "format/quantize_octet.h"

#ifdef WD_HAVE_NVIDIA_TYPES
#include <cuda_fp4.h>
#include <cuda_fp8.h>
#endif

namespace wd {
namespace {

// Tells the zeros apart, and not the NaNs.
uint32_t identity(float value) { return std::isnan(value) ? kFloatNanBits : bits_of(value); }

TEST(Codes, E4m3FollowsItsDefinition) {
  for (uint32_t code = 0; code < 256; ++code) {
    const int exponent = static_cast<int>(code >> 3 & 15);
    const auto mantissa = static_cast<float>(code & 7);
    float expected = exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
    if ((code & 0x7f) == 0x7f) expected = NAN;
    EXPECT_EQ(identity(E4m3Element::decode(code)), identity(code < 128 ? expected : -expected)) << code;
  }
}

TEST(Codes, E2m1FollowsItsDefinition) {
  constexpr std::array kValues{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  for (uint32_t code = 0; code < 16; ++code) {
    EXPECT_EQ(bits_of(E2m1Element::decode(code)), bits_of(code < 8 ? kValues[code] : -kValues[code - 8]));
  }
}

TEST(Codes, E8m0IsAPowerOfTwoThatEncodesUpwards) {
  for (uint32_t code = 0; code < 255; ++code) {
    const float scale = e8m0_to_float(code);
    EXPECT_EQ(scale, std::ldexp(1.0F, static_cast<int>(code) - 127));
    EXPECT_EQ(encode_scale(scale, WD_E8M0), code);
    EXPECT_EQ(encode_scale(std::nextafter(scale, INFINITY), WD_E8M0), std::min(code + 1, 254U));
  }
  EXPECT_TRUE(std::isnan(e8m0_to_float(255)));
}

TEST(Codes, TheEvenColumnIsTheLowNibble) {
  constexpr std::array<uint8_t, 4> kRow{0x10, 0x32, 0x54, 0x76};
  for (int column = 0; column < 8; ++column) {
    EXPECT_EQ(code_at<Uint4Element>(kRow.data(), column), column);
    EXPECT_EQ(load_octet<4>(kRow.data(), 0).code(column), column);
  }
}

template <class Element>
void expect_codes_come_back() {
  for (uint32_t code = 0; code < 1U << Element::kBits; ++code) {
    const float value = Element::decode(code);
    EXPECT_EQ(identity(centred_value<Element>(code, 0)), identity(value)) << code;
    EXPECT_EQ(Encoder<Element>::encode(value), std::isnan(value) ? 0x7f : code);
  }
}

TEST(Codes, ComeBackFromTheirValues) {
  expect_codes_come_back<E4m3Element>();
  expect_codes_come_back<E2m1Element>();
  expect_codes_come_back<Uint4Element>();
}

TEST(Codes, ScalesStayOffZeroAndInfinity) {
  EXPECT_EQ(decode_bits(encode_scale(1e-30F, WD_F16), WD_F16), 0x1p-24F);
  EXPECT_EQ(decode_bits(encode_scale(1e30F, WD_F16), WD_F16), 65504);
  EXPECT_EQ(decode_bits(encode_scale(1e-30F, WD_E4M3), WD_E4M3), 0x1p-9F);
  EXPECT_EQ(decode_bits(encode_scale(1e30F, WD_E4M3), WD_E4M3), 448);
}

#ifdef WD_HAVE_NVIDIA_TYPES

TEST(NvidiaOracle, DecodesEveryCodeAlike) {
  for (uint32_t code = 0; code < 256; ++code) {
    const auto byte = static_cast<uint8_t>(code);
    EXPECT_EQ(identity(E4m3Element::decode(code)), identity(__half(__nv_cvt_fp8_to_halfraw(byte, __NV_E4M3))));
    EXPECT_EQ(identity(E2m1Element::decode(code & 15)),
              identity(__half(__nv_cvt_fp4_to_halfraw(byte & 15, __NV_E2M1))));
    EXPECT_EQ(identity(e8m0_to_float(code)), identity(__nv_bfloat16(__nv_cvt_e8m0_to_bf16raw(byte))));
  }
}

// Every BF16 number, which takes in every tie, and the floats on either side of it.
TEST(NvidiaOracle, EncodesAlike) {
  for (uint32_t upper = 0; upper < 0x10000; ++upper) {
    for (const uint32_t lower : {0U, 1U, 0xffffU}) {
      const float value = float_from_bits(upper << 16 | lower);
      if (std::isnan(value)) continue;
      ASSERT_EQ(Encoder<E4m3Element>::encode(value), __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3)) << value;
      ASSERT_EQ(Encoder<E2m1Element>::encode(value), __nv_cvt_float_to_fp4(value, __NV_E2M1, cudaRoundNearest))
          << value;
      ASSERT_EQ(float_to_f16(value), __half_raw(__float2half_rn(value)).x) << value;
      ASSERT_EQ(float_to_bf16(value), __nv_bfloat16_raw(__float2bfloat16_rn(value)).x) << value;
    }
  }
}

#endif

}  // namespace
}  // namespace wd
