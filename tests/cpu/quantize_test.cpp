#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/weights.h"

namespace wd::cpu_test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

Weights quantized_row(wd_format format, std::vector<float> row, size_t columns, const WeightsOptions& options = {}) {
  row.resize(columns);
  return Weights(format, 1, 1, static_cast<int>(columns), options).quantize(to_bf16(row));
}

float first_scale(const Weights& weights) { return load_float(weights.scales.data(), weights.matrix().scale_dtype); }
Bytes first_codes(const Weights& weights) { return {weights.codes.begin(), weights.codes.begin() + 4}; }

TEST(Recipe, Mxfp4TakesTheLargestExponentLessTwoAndSaturates) {
  const Weights weights = quantized_row(WD_FORMAT_MXFP4, {15, -12, 0.5F, 1.5F, 2.5F, 5, 7, 10}, 64);
  EXPECT_THAT(weights.scales, ElementsAre(128, 0));
  EXPECT_THAT(first_codes(weights), ElementsAre(0xf7, 0x20, 0x42, 0x66));
}

TEST(Recipe, Mxfp8TakesTheLargestExponentLessEight) {
  const Weights weights = quantized_row(WD_FORMAT_MXFP8, {1.9375F, -1, 0x1p-17F, 0}, 32);
  EXPECT_THAT(weights.scales, ElementsAre(119));
  EXPECT_THAT(first_codes(weights), ElementsAre(0x7e, 0xf8, 0x01, 0x00));
}

TEST(Recipe, Fp8ScalesTheLargestWeightTo448) {
  const Weights weights = quantized_row(WD_FORMAT_FP8_BLOCK, {-7, 3.5F, 1}, 128);
  EXPECT_EQ(first_scale(weights), 7.0F / 448);
  EXPECT_THAT(first_codes(weights), ElementsAre(0xfe, 0x76, 0x68, 0x00));
}

TEST(Recipe, PowerOfTwoFp8ScalesRoundUp) {
  EXPECT_EQ(first_scale(quantized_row(WD_FORMAT_FP8_BLOCK, {448}, 128, {.scale_dtype = WD_E8M0})), 1);
  EXPECT_EQ(first_scale(quantized_row(WD_FORMAT_FP8_BLOCK, {450}, 128, {.scale_dtype = WD_E8M0})), 2);
}

TEST(Recipe, Nvfp4PutsTheLargestBlockScaleAt448) {
  std::vector<float> row(48);
  row[0] = 21;
  row[1] = -7;
  row[16] = 5.25F;
  const Weights weights = quantized_row(WD_FORMAT_NVFP4, row, 48);
  EXPECT_THAT(weights.global_scales, ElementsAre(21.0F / (6 * 448)));
  EXPECT_THAT(weights.scales, ElementsAre(0x7e, 0x6e, 0x38));
  EXPECT_EQ(weights.codes[0], 0xc7);
}

TEST(Recipe, Int4DividesBySevenAndAHalf) {
  const Weights weights = quantized_row(WD_FORMAT_INT4, {15, -15, 1, 3, -2, 0, 12, -13}, 128);
  EXPECT_EQ(first_scale(weights), 2);
  EXPECT_THAT(first_codes(weights), ElementsAre(0x0f, 0xa8, 0x87, 0x2e));
}

TEST(Recipe, Int4WithZeroPointsSpansTheRange) {
  const Weights weights = quantized_row(WD_FORMAT_INT4_ZP, {-6, 24, 0, 4}, 128);
  EXPECT_EQ(first_scale(weights), 2);
  EXPECT_THAT(weights.zero_points, ElementsAre(3, 0, 0, 0));
  EXPECT_THAT(first_codes(weights), ElementsAre(0xf0, 0x53, 0x33, 0x33));
}

TEST(Layout, CountsPartialBlocks) {
  const wd_matrices shape{sizeof shape, 3, 130, 200, WD_FORMAT_INT4_ZP, 64, 0};
  auto layout = sized<wd_layout>();
  succeed(wd_quantized_layout(&shape, WD_F16, &layout));
  EXPECT_EQ(layout.weight_bytes, 3 * 130 * 100);
  EXPECT_EQ(layout.scale_bytes, 3 * 130 * 4 * 2);
  EXPECT_EQ(layout.zero_point_bytes, 3 * 17 * 4 * 4);
  EXPECT_EQ(layout.global_scale_bytes, 0);
  EXPECT_EQ(layout.whole_blocks, 0);
}

TEST(Layout, PassesFourGigabytes) {
  const wd_matrices shape{sizeof shape, 1024, 8192, 8192, WD_FORMAT_NVFP4, 0, 0};
  auto layout = sized<wd_layout>();
  succeed(wd_quantized_layout(&shape, WD_DTYPE_DEFAULT, &layout));
  EXPECT_EQ(layout.weight_bytes, int64_t{1} << 35);
  EXPECT_EQ(layout.scale_bytes, int64_t{1} << 32);
  EXPECT_EQ(layout.scale_dtype, WD_E4M3);
  EXPECT_EQ(layout.global_scale_bytes, 4096);
  EXPECT_EQ(layout.whole_blocks, 1);
}

TEST(QuantizeArguments, AreRefusedByName) {
  Weights weights(WD_FORMAT_NVFP4, 2, 8, 32);
  const Bf16s values(weights.count());
  const wd_context context = cpu_context();
  const wd_dense dense = dense_view(values);
  wd_projection projection = weights.projection();
  const auto message = [](wd_status status) { return std::string(status == WD_OK ? "" : wd_last_error()); };
  EXPECT_THAT(message(wd_dequantize(&context, &weights.shape, &projection, 1, 2, &dense)), HasSubstr("2 experts"));
  EXPECT_THAT(message(wd_dequantize(&context, &weights.shape, &projection, -1, 1, &dense)), HasSubstr("first_expert"));
  EXPECT_THAT(message(wd_quantize(&context, &weights.shape, nullptr, &projection)), HasSubstr("source is null"));
  const wd_dense too_wide{sizeof too_wide, dense.data, 0, int64_t{1} << 32};
  EXPECT_THAT(message(wd_quantize(&context, &weights.shape, &too_wide, &projection)), HasSubstr("source.row_stride"));
  projection.global_scales = nullptr;
  EXPECT_THAT(message(wd_quantize(&context, &weights.shape, &dense, &projection)), HasSubstr("target.global_scales"));
  weights.shape.columns = 30;
  EXPECT_THAT(message(wd_quantize(&context, &weights.shape, &dense, &projection)), HasSubstr("matrices.columns"));
}

using Quantize = EachFormat;

// Relative L2 error on normal weights: 3 mantissa bits give about 2.7%, and 16 levels 10 to 13%.
double expected_error(wd_format format, const WeightsOptions& options) {
  const int bits = format_info(format).bits;
  if (bits != 4) return bits == 8 ? 0.035 : 0;
  return options.scale_dtype == WD_E8M0 ? 0.22 : options.group_size == -1 ? 0.17 : 0.15;
}

TEST_P(Quantize, StaysCloseToTheSource) {
  for (const WeightsOptions& options : variations(GetParam())) {
    Weights weights(GetParam(), 2, 21, 168, options);
    const Bf16s source = random_bf16(weights.count(), 1, 0.02F);
    const std::vector<double> values = weights.quantize(source).values();
    double error = 0;
    double norm = 0;
    for (size_t i = 0; i < source.size(); ++i) {
      error += std::pow(values[i] - bf16_to_float(source[i]), 2);
      norm += std::pow(bf16_to_float(source[i]), 2);
    }
    EXPECT_LE(std::sqrt(error / norm), expected_error(GetParam(), options));
  }
}

TEST_P(Quantize, KeepsZerosAndExtremesFinite) {
  for (const WeightsOptions& options : variations(GetParam())) {
    for (const float size : {0.0F, 0x1p-133F, 0x1p-100F, 0x1p127F}) {
      const std::vector<double> values = quantized_row(GetParam(), {size, -size}, 64, options).values();
      EXPECT_TRUE(std::isfinite(values[0]) && values[0] >= 0 && values[1] <= 0) << size;
      EXPECT_EQ(values[2], 0);
      EXPECT_EQ(values[63], 0);
    }
  }
}

TEST_P(Quantize, NeverHidesAWeightThatIsNotFinite) {
  for (const float bad : {kNan, -kNan, std::numeric_limits<float>::infinity()}) {
    EXPECT_FALSE(std::isfinite(quantized_row(GetParam(), {1, bad}, 64).values()[1]));
  }
}

TEST_P(Quantize, GivesTheSameBytesOnAnyThreadCount) {
  Weights one(GetParam(), 2, 136, 520);
  Weights many = one;
  const Bf16s source = random_bf16(one.count(), 2);
  one.quantize(source, 1);
  many.quantize(source, 5);
  EXPECT_EQ(one.codes, many.codes);
  EXPECT_EQ(one.scales, many.scales);
  EXPECT_EQ(one.zero_points, many.zero_points);
}

// Both kernels give the exact value, rounded to FP32 and then to BF16.
void expect_rounded(const Weights& weights) {
  const std::vector<double> exact = weights.values();
  const Bf16s fast = weights.dequantize();
  EXPECT_EQ(fast, weights.dequantize("simd=0"));
  for (size_t i = 0; i < exact.size(); ++i) {
    const uint16_t nearest = std::isnan(exact[i]) ? 0x7fff : float_to_bf16(static_cast<float>(exact[i]));
    if (fast[i] != nearest) FAIL() << "weight " << i << " is " << bf16_to_float(fast[i]) << ", not " << exact[i];
  }
}

TEST_P(Quantize, DequantisingRoundsEveryCodeAndScale) { expect_rounded(every_code(GetParam())); }

TEST_P(Quantize, DequantisingFollowsShardsAndScaleTypes) {
  for (const WeightsOptions& options : variations(GetParam())) {
    Weights weights(GetParam(), 2, 21, 168, options);
    expect_rounded(weights.quantize(random_bf16(weights.count(), 3)));
  }
}

TEST_P(Quantize, DequantisingARangeWritesOnlyItsRows) {
  constexpr size_t kRows = 8;
  constexpr size_t kColumns = 40;
  constexpr size_t kStride = kColumns + 1;
  constexpr uint16_t kGuard = 0xabcd;
  Weights weights(GetParam(), 4, kRows, kColumns);
  const Bf16s whole = weights.quantize(random_bf16(weights.count(), 4)).dequantize();
  Bf16s expected(3 * kRows * kStride, kGuard);
  for (size_t row = 0; row < 2 * kRows; ++row) {
    std::memcpy(&expected[row * kStride], &whole[(kRows + row) * kColumns], kColumns * sizeof kGuard);
  }
  Bf16s target(expected.size(), kGuard);
  wd_dense dense = dense_view(target);
  dense.row_stride = kStride * sizeof kGuard;
  const wd_context context = cpu_context();
  const wd_projection source = weights.projection();
  succeed(wd_dequantize(&context, &weights.shape, &source, 1, 2, &dense));
  EXPECT_EQ(target, expected);
}

INSTANTIATE_TEST_SUITE_P(Cpu, Quantize, testing::ValuesIn(format_ids()), format_test_name);

}  // namespace
}  // namespace wd::cpu_test
