// Making packed BF16, and getting every bit back. The other suites multiply by it.
#include <gmock/gmock.h>
#include <warpdecode/warpdecode.hpp>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "support/fixture.h"
#include "support/random.h"

namespace wd::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using warpdecode::make;
using Bf16s = std::vector<uint16_t>;

// The variant's kernel plays no part.
std::vector<Case> each_device() {
  std::vector<Variant> list = variants();
  list.erase(std::ranges::unique(list, {}, &Variant::device).begin(), list.end());
  return each_variant(list);
}

WD_SUITE(Packing, each_device());

Region poisoned(wd_device device, int64_t bytes) {
  Region region(device, std::max<int64_t>(bytes, 1), Fence::kBands);
  region.poison();
  return region;
}

// Weights on a device, `offset` bytes into their buffer, with room for what they pack to.
class Packed {
 public:
  Packed(wd_device device, const Bf16s& weights, int experts, int columns, int offset = 0)
      : context{.size = sizeof context, .device = device},
        matrices{sizeof matrices, experts, static_cast<int>(weights.size()) / experts / columns, columns,
                 WD_FORMAT_BF16_PACKED},
        device_(device),
        offset_(offset),
        dense_(poisoned(device, offset + 2 * std::ssize(weights))) {
    dense_.write(offset, weights.data(), 2 * weights.size());
    source.data = dense_.data() + offset;
    packing = warpdecode::measure_packing(context, matrices, source);
    const wd_layout layout = warpdecode::quantized_layout(matrices);
    const auto add = [&](int64_t bytes) { return tensors_.emplace_back(poisoned(device, bytes)).data(); };
    projection.weights = add(layout.weight_bytes);
    projection.scales = add(layout.scale_bytes);
    projection.exceptions = add(layout.exception_bytes);
    projection.exception_list = add(packing.exception_list_bytes);
    projection.exception_list_bytes = packing.exception_list_bytes;
  }

  Packed& pack() {
    warpdecode::pack(context, matrices, source, projection);
    return *this;
  }

  [[nodiscard]] Bf16s unpack(int first_expert = 0) const {
    const int count = matrices.num_experts - first_expert;
    Bf16s weights(int64_t{count} * matrices.rows * matrices.columns);
    const Region region = poisoned(device_, offset_ + 2 * std::ssize(weights));
    const wd_dense target{.size = sizeof target, .data = region.data() + offset_};
    warpdecode::dequantize(context, matrices, projection, first_expert, count, target);
    std::memcpy(weights.data(), region.contents().data() + offset_, 2 * weights.size());
    return weights;
  }

  [[nodiscard]] std::vector<Bytes> tensors() const {
    std::vector<Bytes> all(tensors_.size());
    std::ranges::transform(tensors_, all.begin(), &Region::contents);
    return all;
  }
  [[nodiscard]] const Region& records() const { return tensors_.at(2); }

  wd_context context;
  wd_matrices matrices;
  wd_dense source = make<wd_dense>();
  wd_projection projection = make<wd_projection>();
  wd_packing packing{};

 private:
  wd_device device_;
  int offset_;
  Region dense_;
  std::vector<Region> tensors_;
};

Bf16s gaussian(size_t count, Random& random) {
  Bf16s weights(count);
  for (uint16_t& weight : weights) {
    const float radius = std::sqrt(-2 * std::log(1 - random.between(0, 1)));
    weight = float_to_bf16(0.02F * radius * std::cos(random.between(0, 6.2831853F)));
  }
  return weights;
}

// Each row draws its exponents from a run of its own place and length. Some mantissas are cut short.
Bf16s wild_rows(int rows, int columns, Random& random) {
  Bf16s weights;
  for (int row = 0; row < rows; ++row) {
    const int lowest = random.below(256);
    const int span = 1 + random.below(24);
    for (int column = 0; column < columns; ++column) {
      const auto mantissa = static_cast<int>(random.bits() << random.below(8) & 0x7fU);
      weights.push_back(random.below(2) << 15 | (lowest + random.below(span)) % 256 << 7 | mantissa);
    }
  }
  return weights;
}

TEST_P(Packing, EveryBitPatternComesBack) {
  Bf16s weights(1 << 16);
  std::iota(weights.begin(), weights.end(), 0);
  for (const int columns : {32, 2048, 4096}) {
    EXPECT_EQ(Packed(variant().device, weights, 2, columns).pack().unpack(), weights) << columns;
  }
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = static_cast<uint16_t>(i * 40503);  // odd, so a permutation
  EXPECT_EQ(Packed(variant().device, weights, 2, 64).pack().unpack(), weights);
}

// A row holds one weight that sets its scale, and two that fit in its record whether or not they have a code.
TEST_P(Packing, AWeightIsAnExceptionOnlyIfNoCodeHasItsValue) {
  constexpr int kColumns = 32;
  Random random(1);
  Bf16s weights;
  int64_t without_code = 0;
  for (int scale = 15; scale < 255; ++scale) {
    for (int exponent = std::max(0, scale - 24); exponent <= scale; ++exponent) {
      weights.resize(weights.size() + kColumns, random.below(2) << 15);
      uint16_t* row = &weights[weights.size() - kColumns];
      row[0] = scale << 7;
      for (const int column : {1 + random.below(15), 16 + random.below(16)}) {
        row[column] = random.below(2) << 15 | exponent << 7 | (random.bits() << random.below(8) & 0x7fU);
        const double steps = std::ldexp(double{bf16_to_float(row[column])}, 127 + 21 - scale);  // of the least code
        without_code += steps == std::floor(steps) ? 0 : 1;
      }
    }
  }
  Packed packed(variant().device, weights, 1, kColumns);
  EXPECT_EQ(packed.packing.exceptions, without_code);
  EXPECT_EQ(packed.packing.exception_list_bytes, 0);
  EXPECT_EQ(packed.pack().unpack(), weights);
}

TEST_P(Packing, RandomMatricesComeBackAndPackAsOnTheCpu) {
  Random random(2);
  for (int round = 0; round < 12; ++round) {
    const int experts = 1 + random.below(4);
    const int columns = 32 * (1 + random.below(12));
    const Bf16s weights = wild_rows(experts * (1 + random.below(150)), columns, random);
    Packed packed(variant().device, weights, experts, columns, round % 2 * 2);
    Packed on_cpu(WD_DEVICE_CPU, weights, experts, columns);
    on_cpu.context.threads = 1;
    on_cpu.matrices.is_down = packed.matrices.is_down = round % 3;
    on_cpu.projection.shard_offset = packed.projection.shard_offset = 32 * round;
    EXPECT_EQ(packed.pack().tensors(), on_cpu.pack().tensors()) << round;
    const int first = random.below(experts);
    EXPECT_EQ(packed.unpack(first), Bf16s(weights.begin() + first * std::ssize(weights) / experts, weights.end()))
        << round;
  }
}

TEST_P(Packing, TheWidestRowMayBeAllExceptions) {
  const Bf16s nans(65504, 0xffc1);
  Packed packed(variant().device, nans, 1, 65504);
  EXPECT_EQ(packed.packing.most_row_exceptions, 65504);
  EXPECT_EQ(packed.pack().unpack(), nans);
}

TEST_P(Packing, GaussianWeightsTakeLittleOverTwelveBitsWhateverTheirOutliers) {
  constexpr int kRows = 128;
  constexpr int kColumns = 2048;
  Random random(3);
  Bf16s weights = gaussian(size_t{kRows} * kColumns, random);
  const wd_packing plain = Packed(variant().device, weights, 2, kColumns).packing;
  EXPECT_TRUE(plain.gains);
  EXPECT_NEAR(static_cast<double>(plain.exceptions) / static_cast<double>(weights.size()), 1e-4, 6e-5);
  EXPECT_LT(8.0 * static_cast<double>(plain.packed_bytes) / static_cast<double>(weights.size()), 12.04);
  for (int row = 0; row < kRows; ++row) weights[row * kColumns + row] = float_to_bf16(row % 2 == 0 ? 1e4F : kInfinity);
  EXPECT_LE(Packed(variant().device, weights, 2, kColumns).packing.exceptions, plain.exceptions + kRows);
}

TEST_P(Packing, OneMatrixThatWouldNotGainIsReported) {
  Random random(4);
  Bf16s weights = gaussian(size_t{8} * 32 * 256, random);
  EXPECT_TRUE(Packed(variant().device, weights, 8, 256).packing.gains);
  for (int i = 0; i < 64; ++i) weights[i * 100] = 0x0123;
  EXPECT_FALSE(Packed(variant().device, weights, 8, 256).packing.gains);
}

TEST_P(Packing, ADeadNeuronPaysInOneExpertAndNotInAll) {
  constexpr int kExperts = 16;
  constexpr int kRows = 16;
  constexpr int kColumns = 512;
  Random random(6);
  Bf16s weights = gaussian(size_t{kExperts} * kRows * kColumns, random);
  const auto gains_with_dead_column_in = [&](int experts) {
    for (int row = 0; row < experts * kRows; ++row) weights[row * kColumns + 7] = float_to_bf16(1e-28F);
    return Packed(variant().device, weights, kExperts, kColumns).packing.gains != 0;
  };
  EXPECT_TRUE(gains_with_dead_column_in(1));
  EXPECT_FALSE(gains_with_dead_column_in(kExperts));
}

TEST_P(Packing, PackedWeightsGiveWhatTheirSourceGives) {
  const ExpertsSpec spec{.experts = 2, .hidden = 288, .intermediate = 96};
  const TestExperts plain = random_experts(spec);
  ExpertsSpec packed_spec = spec;
  packed_spec.format = WD_FORMAT_BF16_PACKED;
  const TestExperts packed = allocate_experts(packed_spec);
  for (const auto member : kProjections) {
    const Projection& from = plain.*member;
    for (int row = 0; row < from.rows; row += 2) {  // most of the row vanishes, and what is left are exceptions
      for (int k = 0; k < from.columns; ++k) {
        if (k % (row + 64) != 5) from.set_code(1, row, k, float_to_bf16(1e-20F));
      }
    }
    const wd_matrices matrices{sizeof matrices, 2, from.rows, from.columns, WD_FORMAT_BF16_PACKED};
    warpdecode::pack(make<wd_context>(), matrices, {.size = sizeof(wd_dense), .data = from.weights.data},
                     (packed.*member).view(in_place));
  }
  const Tokens tokens = check(Layer(packed), {.count = 4});
  expect_pass(compare_close(outputs_of(tokens), oracle_outputs(Layer(plain), tokens)), "against BF16");
}

TEST_P(Packing, DamagedRecordsTouchNothingOutOfBounds) {
  Random random(5);
  const Bf16s weights = wild_rows(64, 64, random);
  Packed packed(variant().device, weights, 1, 64);
  packed.pack();
  const std::vector<uint32_t> records{0xffff0000U, 0, 0x00030000U, 0xffffffffU, 0x00401234U, 0xffffffffU};
  packed.records().write(0, records.data(), 4 * records.size());
  EXPECT_TRUE(
      std::equal(weights.begin() + ptrdiff_t{3} * 64, weights.end(), packed.unpack().begin() + ptrdiff_t{3} * 64));
}

TEST_P(Packing, BadArgumentsAreRefusedByNameAndWriteNothing) {
  Random random(6);
  const Packed good(variant().device, wild_rows(64, 64, random), 2, 64);
  const std::vector<Bytes> before = good.tensors();
  const auto expect_refusal = [&](const char* message, void (*spoil)(Packed&)) {
    const auto attempt = [&] {
      Packed bad = good;
      spoil(bad);
      bad.pack();
    };
    EXPECT_THAT(attempt, ThrowsMessage<warpdecode::Error>(HasSubstr(message)));
  };
  expect_refusal("but these weights need", [](Packed& p) { p.projection.exception_list_bytes -= 4; });
  expect_refusal("target.exception_list_bytes is -4", [](Packed& p) { p.projection.exception_list_bytes = -4; });
  expect_refusal("target.exception_list is null", [](Packed& p) { p.projection.exception_list = nullptr; });
  expect_refusal("target.exceptions is null", [](Packed& p) { p.projection.exceptions = nullptr; });
  expect_refusal("target.exception_row_stride is 12", [](Packed& p) { p.projection.exception_row_stride = 12; });
  expect_refusal("40 columns; bf16-packed needs a multiple of 32", [](Packed& p) { p.matrices.columns = 40; });
  expect_refusal("bf16-packed takes at most 65535", [](Packed& p) { p.matrices.columns = 65536; });
  expect_refusal("target.shard_offset is 8", [](Packed& p) { p.projection.shard_offset = p.matrices.is_down = 8; });
  expect_refusal("only bf16-packed is packed", [](Packed& p) { p.matrices.format = WD_FORMAT_MXFP8; });
  expect_refusal("which wd_pack makes",
                 [](Packed& p) { warpdecode::quantize(p.context, p.matrices, p.source, p.projection); });
  expect_refusal("mxfp8 has no exceptions", [](Packed& p) {
    p.matrices.format = WD_FORMAT_MXFP8;
    warpdecode::quantize(p.context, p.matrices, p.source, p.projection);
  });
  EXPECT_EQ(good.tensors(), before);
}

}  // namespace
}  // namespace wd::test
