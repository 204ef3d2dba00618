// What is particular to the CPU back end. The conformance suite has the rest.
#include <gmock/gmock.h>

#include <atomic>
#include <cfenv>
#include <cmath>
#include <cstdlib>
#include <new>
#include <thread>

#include "cpu/kernels.h"
#include "cpu/weights.h"
#include "ops/moe/reference.h"

namespace {
std::atomic<int64_t> allocations = 0;
}

void* operator new(size_t bytes) {
  ++allocations;
  void* memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept { return std::malloc(bytes); }
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace wd::cpu_test {
namespace {

constexpr int kExperts = 4;
constexpr int kHidden = 136;
constexpr int kIntermediate = 88;
constexpr int kTopK = 3;
constexpr int kTokens = 50;  // enough to give one expert more pairs than a tile holds

WeightsOptions along(WeightsOptions options, bool is_down) {
  options.is_down = is_down;
  return options;
}

// A routed block with F32 output.
class Layer {
 public:
  explicit Layer(wd_format format, const WeightsOptions& options = {})
      : gate_(format, kExperts, kIntermediate, kHidden, along(options, false)),
        up_(gate_),
        down_(format, kExperts, kHidden, kIntermediate, along(options, true)),
        projections_{gate_.quantize(random_bf16(gate_.count(), 1, 0.1F)).projection(),
                     up_.quantize(random_bf16(up_.count(), 2, 0.1F)).projection(),
                     down_.quantize(random_bf16(down_.count(), 3, 0.1F)).projection()} {
    experts_.num_experts = router_.num_experts = kExperts;
    experts_.hidden = router_.hidden = kHidden;
    experts_.intermediate = kIntermediate;
    experts_.format = format;
    experts_.group_size = options.group_size;
    experts_.gate = projections_.data();
    experts_.up = &projections_[1];
    experts_.down = &projections_[2];
    router_.weights = router_weights_.data();
    block.router = &router_;
    block.experts = &experts_;
  }

  wd_block block = sized<wd_block>();
  Bf16s x = random_bf16(size_t{kTokens} * kHidden, 4);

 private:
  Weights gate_, up_, down_;
  std::array<wd_projection, 3> projections_;
  Bf16s router_weights_ = random_bf16(size_t{kExperts} * kHidden, 5, 0.1F);
  wd_experts experts_ = sized<wd_experts>();
  wd_router router_ = sized<wd_router>();
};

// The buffers of one call on tokens [first, first + tokens).
class Call {
 public:
  explicit Call(const Layer& layer, int first = 0, int tokens = kTokens)
      : layer_(layer), y_(static_cast<size_t>(tokens) * kHidden) {
    batch_.tokens = tokens;
    batch_.top_k = kTopK;
    batch_.x = &layer.x[static_cast<size_t>(first) * kHidden];
    batch_.ids = ids_.data();
    batch_.routing_weights = weights_.data();
    batch_.y = y_.data();
    batch_.y_dtype = WD_F32;
    size_t bytes = 0;
    succeed(wd_workspace_bytes(&layer.block, tokens, kTopK, &bytes));
    workspace_.resize(bytes);
  }

  const std::vector<float>& run(wd_context context = cpu_context()) {
    context.workspace = workspace_.data();
    context.workspace_bytes = workspace_.size();
    succeed(wd_block_forward(&context, &layer_.block, &batch_));
    return y_;
  }

  [[nodiscard]] double relative_error(int token) const {
    const Block block = checked_block(&layer_.block);
    const std::vector<double> expected = reference_output(block, checked_batch(&batch_, block), token);
    double error = 0;
    double norm = 0;
    for (int i = 0; i < kHidden; ++i) {
      error += std::pow(y_[token * kHidden + i] - expected[i], 2);
      norm += std::pow(expected[i], 2);
    }
    return std::sqrt(error / norm);
  }

 private:
  const Layer& layer_;
  std::vector<float> y_;
  std::array<int32_t, size_t{kTokens} * kTopK> ids_{};
  std::array<float, size_t{kTokens} * kTopK> weights_{};
  Bytes workspace_;
  wd_batch batch_ = sized<wd_batch>();
};

// A processor that lacks an instruction set runs the one before it again.
constexpr std::array kTunings{"simd=0", "simd=avx2", "simd=avx512"};
constexpr std::array kVectorTunings{kTunings[1], kTunings[2]};

cpu::Dots multiplied(const char* tuning, const cpu::Tile& tile) {
  cpu::Dots dots;
  cpu::choose_kernels(cpu::instruction_set(cpu_context(0, tuning)), tile.format).multiply(tile, dots);
  return dots;
}

using CpuBackend = EachFormat;

TEST_P(CpuBackend, MatchesTheReferenceOnEveryKernel) {
  for (const WeightsOptions& options : variations(GetParam())) {
    const Layer layer(GetParam(), options);
    for (const char* tuning : kTunings) {
      Call call(layer, 0, 3);
      call.run(cpu_context(0, tuning));
      // Rounding the activations to BF16 is the only loss, and each is off by at most 2^-8.
      for (int token = 0; token < 3; ++token) EXPECT_LT(call.relative_error(token), 0x1p-8) << tuning;
    }
  }
}

TEST_P(CpuBackend, BitsDependOnNeitherThreadsNorOtherTokens) {
  const Layer layer(GetParam(), {.shard_offset = 104});
  for (const char* tuning : kTunings) {
    const std::vector<float> all = Call(layer).run(cpu_context(1, tuning));
    EXPECT_EQ(Call(layer).run(cpu_context(7, tuning)), all);
    for (const int tokens : {1, 2, 3, 5}) {
      const int first = kTokens - 2 * tokens;
      const auto start = all.begin() + ptrdiff_t{first} * kHidden;
      EXPECT_EQ(Call(layer, first, tokens).run(cpu_context(tokens, tuning)),
                std::vector(start, start + ptrdiff_t{tokens} * kHidden));
    }
  }
}

void expect_same_bits_among_fewer_inputs(const char* tuning, const cpu::Tile& tile, const cpu::Dots& all) {
  const size_t rows = tile.rows.end;
  for (size_t count = 1; count <= 8; ++count) {
    const cpu::Dots some = multiplied(tuning, {tile.format, tile.matrix, 0, tile.rows, tile.inputs.last(count)});
    for (size_t i = 0; i < count * rows; ++i) {
      ASSERT_EQ(some[i / rows][i % rows], all[tile.inputs.size() - count + i / rows][i % rows])
          << tuning << ", " << count << " inputs";
    }
  }
}

// Long enough for several slices, and for more than a kernel takes of a few inputs at once.
TEST_P(CpuBackend, ADotProductHasTheSameBitsAmongAnyNumberOfInputs) {
  constexpr int kRows = 8;
  constexpr int kColumns = 8232;
  const Bf16s x = random_bf16(kColumns + cpu::kMaxTileInputs, 1);
  const Bf16s source = random_bf16(size_t{kRows} * kColumns, 2);
  cpu::Inputs inputs;
  for (int i = 0; i < cpu::kMaxTileInputs; ++i) inputs[i] = &x[i];
  for (const WeightsOptions& options : variations(GetParam())) {
    Weights weights(GetParam(), 1, kRows, kColumns, options);
    const Matrix matrix = weights.quantize(source).matrix();
    const std::vector<double> values = weights.values();
    double dot = 0;
    double sizes = 0;
    for (int k = 0; k < kColumns; ++k) {
      dot += values[k] * bf16_to_float(x[k]);
      sizes += std::abs(values[k] * bf16_to_float(x[k]));
    }
    const cpu::Tile tile{GetParam(), matrix, 0, {0, kRows}, inputs};
    for (const char* tuning : kVectorTunings) {
      const cpu::Dots all = multiplied(tuning, tile);
      expect_same_bits_among_fewer_inputs(tuning, tile, all);
      EXPECT_NEAR(all[0][0] * matrix.global_scale(0), dot, sizes * 0x1p-22) << tuning;
    }
  }
}

// Such rows and inputs take other loops with AVX-512, which must not draw their neighbours along.
TEST_P(CpuBackend, TinyNumbersChangeNoOtherDotProduct) {
  constexpr int kRows = 8;
  constexpr int kColumns = 520;
  const Bf16s x = random_bf16(kColumns, 1);
  Bf16s with_tiny = x;
  with_tiny[300] = 1;
  Bf16s source = random_bf16(size_t{kRows} * kColumns, 2);
  std::fill_n(source.begin(), kColumns, 1);
  Weights weights(GetParam(), 1, kRows, kColumns);
  const Matrix matrix = weights.quantize(source).matrix();
  const std::array<const uint16_t*, 3> inputs{with_tiny.data(), x.data(), with_tiny.data()};
  for (const char* tuning : kVectorTunings) {
    const cpu::Dots among = multiplied(tuning, {GetParam(), matrix, 0, {0, kRows}, inputs});
    for (size_t i = 0; i < inputs.size(); ++i) {
      const cpu::Dots alone = multiplied(tuning, {GetParam(), matrix, 0, {cpu::kRowGroup, kRows}, {&inputs[i], 1}});
      for (int r = cpu::kRowGroup; r < kRows; ++r) EXPECT_EQ(among[i][r], alone[0][r - cpu::kRowGroup]) << tuning;
    }
  }
}

// Row r holds byte r at one place and zero codes elsewhere, so that a NaN code spoils no other row's check.
Weights one_byte_a_row(wd_format format, size_t place, uint8_t scale_byte, int columns = 40) {
  const FormatInfo& info = format_info(format);
  Weights weights(format, 1, 256, columns, {.scale_dtype = info.scale_dtype == WD_E4M3 ? WD_E4M3 : WD_E8M0});
  for (size_t row = 0; row < 256; ++row)
    weights.codes[row * weights.codes.size() / 256 + place] = static_cast<uint8_t>(row);
  std::ranges::fill(weights.scales, scale_byte);
  for (size_t i = 0; i < weights.zero_points.size(); ++i) weights.zero_points[i] = static_cast<uint8_t>(i * 7);
  return weights;
}

void expect_exact_column(const Weights& weights, int column, float input = 1) {
  const auto format = static_cast<wd_format>(weights.shape.format);
  const Matrix matrix = weights.matrix();
  Bf16s one_hot(matrix.columns);
  one_hot[column] = float_to_bf16(input);
  const std::vector<const uint16_t*> inputs(5, one_hot.data());  // enough to share a panel
  for (const auto& [tuning, count] : {std::pair{kTunings[0], size_t{1}},
                                      {kTunings[1], 1},
                                      {kTunings[1], inputs.size()},
                                      {kTunings[2], 1},
                                      {kTunings[2], inputs.size()}}) {
    for (int first = 0; first < matrix.rows; first += cpu::kMaxTileRows) {
      const cpu::Dots dots =
          multiplied(tuning, {format, matrix, 0, {first, first + cpu::kMaxTileRows}, {inputs.data(), count}});
      with_codec(format, [&]<class Codec>(Codec) {
        for (int r = 0; r < cpu::kMaxTileRows; ++r) {
          const auto expected = static_cast<float>(weight_at<Codec>(matrix, 0, first + r, column) * input);
          const float dot = dots[count - 1][r];
          if (std::isnan(expected) ? std::isnan(dot) : dot == expected) continue;
          FAIL() << tuning << ": row " << first + r << ", column " << column << " is " << dot << ", not " << expected;
        }
      });
    }
  }
}

TEST_P(CpuBackend, EveryCodeIsExactAtEveryPlace) {
  const int bits = format_info(GetParam()).bits;
  for (int column = 0; column < 40; ++column) {
    expect_exact_column(one_byte_a_row(GetParam(), ((column + 1) * bits - 1) / 8, 0x7e), column);
  }
}

// The AVX2 kernel widens one step ahead. Both vector kernels keep a sum unscaled until its block or the row ends.
TEST_P(CpuBackend, EveryCodeIsExactAtTheEdgesOfStepsAndBlocks) {
  const int bits = format_info(GetParam()).bits;
  for (const int column : {0, 31, 32, 64, 127, 128, 255, 256, 288, 319, 320}) {
    Weights weights = one_byte_a_row(GetParam(), ((column + 1) * bits - 1) / 8, 0, 328);
    for (size_t i = 0; i < weights.scales.size(); ++i) weights.scales[i] = static_cast<uint8_t>(0x70 + i % 13);
    expect_exact_column(weights, column);
  }
}

TEST(CpuKernels, ANanCodeSpoilsItsOwnRowForEveryInput) {
  constexpr int kRows = 8;
  constexpr int kColumns = 96;
  const Bf16s ones(kColumns, float_to_bf16(1));
  const std::vector<const uint16_t*> inputs(7, ones.data());
  for (int spoilt = 0; spoilt < kRows; ++spoilt) {
    Weights weights(WD_FORMAT_MXFP8, 1, kRows, kColumns);
    weights.codes[spoilt * kColumns + spoilt * 13] = spoilt % 2 == 0 ? 0x7f : 0xff;
    for (const char* tuning : kVectorTunings) {
      for (size_t count = 1; count <= inputs.size(); ++count) {
        const cpu::Dots dots =
            multiplied(tuning, {WD_FORMAT_MXFP8, weights.matrix(), 0, {0, kRows}, {inputs.data(), count}});
        for (size_t i = 0; i < count * kRows; ++i) {
          EXPECT_EQ(std::isnan(dots[i / kRows][i % kRows]), static_cast<int>(i % kRows) == spoilt) << tuning;
        }
      }
    }
  }
}

// AVX-512's BF16 dot product takes subnormal operands and results for zero.
TEST_P(CpuBackend, SubnormalInputsAndProductsCount) {
  const Weights weights = one_byte_a_row(GetParam(), (18 * format_info(GetParam()).bits - 1) / 8, 0x7e);
  for (const float input : {0x1p-130F, 0x1p-126F, 0x1p-119F, 0x1p-98F, 0x1p-20F})
    expect_exact_column(weights, 17, input);
}

TEST(CpuKernels, SubnormalWeightsCount) {
  Weights weights = one_byte_a_row(WD_FORMAT_BF16, 34, 0);  // the low byte of column 17
  for (const float input : {1.0F, 0x1p100F}) expect_exact_column(weights, 17, input);

  // Also where the rest of the sum is far from subnormal, but no larger than they make it.
  const Bf16s large(40, float_to_bf16(0x1p100F));
  const std::array inputs{large.data()};
  weights.codes[80 + 1] = 1;  // 2^-125 beside row 1's 2^-133
  for (const char* tuning : kTunings) {
    EXPECT_EQ(multiplied(tuning, {WD_FORMAT_BF16, weights.matrix(), 0, {0, 4}, inputs})[0][1], 0x1p-25F + 0x1p-33F);
  }
}

TEST_P(CpuBackend, EveryCodeIsExactUnderEveryScaleByte) {
  const int bits = format_info(GetParam()).bits;
  Weights weights = one_byte_a_row(GetParam(), (18 * bits - 1) / 8, 0);
  for (int byte = 0; byte < (weights.scales.empty() ? 1 : 256); ++byte) {
    std::ranges::fill(weights.scales, static_cast<uint8_t>(byte));
    expect_exact_column(weights, 17);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, CpuBackend, testing::ValuesIn(format_ids()), format_test_name);

TEST(CpuCalls, AllocateNothingOnceWarm) {
  const Layer layer(WD_FORMAT_MXFP8);
  Call call(layer);
  call.run();
  const int64_t before = allocations;
  call.run();
  EXPECT_EQ(allocations, before);
  EXPECT_GT(before, 0);
}

TEST(CpuCalls, MayComeFromSeveralThreadsAtOnce) {
  const Layer layer(WD_FORMAT_FP8_BLOCK);
  const std::vector<float> expected = Call(layer, 0, 4).run();
  std::vector<std::jthread> callers;
  for (int threads = 1; threads <= 4; ++threads) {
    callers.emplace_back([&, threads] {
      Call call(layer, 0, 4);
      for (int i = 0; i < 10; ++i) EXPECT_EQ(call.run(cpu_context(threads)), expected);
    });
  }
}

TEST(CpuCalls, IgnoreAndKeepTheCallersFloatingPointMode) {
  const Layer layer(WD_FORMAT_BF16);
  const std::vector<float> expected = Call(layer, 0, 4).run();
  std::fesetround(FE_UPWARD);
  const std::vector<float> upward = Call(layer, 0, 4).run(cpu_context(1));
  const int mode = std::fegetround();
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(upward, expected);
  EXPECT_EQ(mode, FE_UPWARD);
}

TEST(CpuCalls, TakeTheBestInstructionSetThatTheTuningAllows) {
  const cpu::InstructionSet best = cpu::instruction_set(cpu_context());
  EXPECT_EQ(cpu::instruction_set(cpu_context(0, "simd=0")), cpu::InstructionSet::kPortable);
  EXPECT_EQ(cpu::instruction_set(cpu_context(0, "simd=avx2")), std::min(best, cpu::InstructionSet::kAvx2));
  EXPECT_EQ(cpu::instruction_set(cpu_context(0, "simd=avx512")), best);
  EXPECT_EQ(cpu::instruction_set(cpu_context(0, "simd=1")), best);
}

TEST(CpuCalls, RefuseUnknownTuning) {
  const Layer layer(WD_FORMAT_BF16);
  EXPECT_THAT([&] { Call(layer).run(cpu_context(0, "warps=4")); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("'warps=4'")));
}

}  // namespace
}  // namespace wd::cpu_test
