// Results that are known without the oracle: every code and scale byte, where each scale applies, and the activations.
#include <algorithm>
#include <cmath>

#include "support/fixture.h"
#include "support/random.h"

namespace wd::test {
namespace {

WD_SUITE(Exact, each_format());
WD_SUITE(Formulas, each_variant());

using Target = Projection TestExperts::*;

const char* name_of(Target target) {
  if (target == &TestExperts::gate) return "gate";
  return target == &TestExperts::up ? "up" : "down";
}

// A square layer whose output is the target matrix times x. Its tiny alpha makes the sigmoid exactly 1/2, so the
// activation is g u / 2; a bias of 2 stands in for one of those, and the remaining matrix is the identity.
TestExperts probe(ExpertsSpec spec, Target target) {
  spec.intermediate = spec.hidden = width_for(spec.format, spec.hidden);
  spec.bias_dtype = WD_BF16;
  spec.alpha = 1e-37F;
  TestExperts experts = zero_experts(spec);
  const Projection& constant = target == &TestExperts::gate ? experts.up : experts.gate;
  const Projection& identity = target == &TestExperts::down ? experts.up : experts.down;
  const uint32_t one = code_of(spec.format, 1);
  for (int expert = 0; expert < spec.experts; ++expert) {
    for (int row = 0; row < spec.hidden; ++row) {
      constant.set_bias(expert, row, 2);
      identity.set_code(expert, row, row, one);
    }
  }
  return experts;
}

// Token t goes to expert t % E with weight 1, and its x is zero.
Tokens blank_tokens(const Layer& layer, int count, wd_dtype x_dtype = WD_BF16) {
  Tokens tokens = random_tokens(layer, {.count = count, .top_k = 1, .x_dtype = x_dtype, .y_dtype = WD_F32});
  for (int token = 0; token < count; ++token) {
    fill_row(tokens.x, token, tokens.hidden, 0);
    tokens.ids.store_id(token, 0, token % layer.id_count());
    tokens.weights.store(token, 0, 1);
  }
  return tokens;
}

double e4m3(int byte) {
  const int exponent = byte >> 3 & 15;
  const int fraction = byte & 7;
  if (exponent == 15 && fraction == 7) return kNan;
  return (byte < 128 ? 1 : -1) * (exponent == 0 ? std::ldexp(fraction, -9) : std::ldexp(8 + fraction, exponent - 10));
}

double e8m0(int byte) { return byte == 255 ? kNan : std::ldexp(1.0, byte - 127); }

// For BF16 the scale byte stands for the exponent field, and the code for the other eight bits.
double published_value(wd_format format, int code, int scale_byte, int zero_point) {
  constexpr double kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
  switch (format) {
    case WD_FORMAT_BF16:
      return (code < 128 ? 1 : -1) * (code % 128 + (scale_byte == 0 ? 0 : 128)) * e8m0(std::max(scale_byte, 1)) / 128;
    case WD_FORMAT_MXFP4:
      return kE2m1[code] * e8m0(scale_byte);
    case WD_FORMAT_NVFP4:
      return kE2m1[code] * e4m3(scale_byte);
    case WD_FORMAT_INT4:
    case WD_FORMAT_INT4_ZP:
      return (code - zero_point) * e8m0(scale_byte);
    case WD_FORMAT_BF16_PACKED: {
      const int exponent = code >> 7 & 15;
      const double magnitude = std::ldexp(code % 128 + (exponent == 0 ? 0 : 128), std::max(exponent, 1) - 22);
      return (code < 2048 ? magnitude : -magnitude) * e8m0(scale_byte);
    }
    default:
      return e4m3(code) * e8m0(scale_byte);
  }
}

// Puts 32 codes under one scale byte down a column of that expert, and returns their values.
std::vector<double> write_column(const Projection& matrix, wd_format format, int expert, int column, int first_code) {
  std::vector<double> values(matrix.rows);
  for (int row = 0; row < matrix.rows; ++row) {
    const int zero_point = format == WD_FORMAT_INT4_ZP ? (expert + row / 2) % 16 : 8;
    if (format == WD_FORMAT_INT4_ZP) matrix.set_zero_point(expert, row, 0, zero_point);
    int code = (first_code + row) % (matrix.bits == 4 ? 16 : 256);
    if (matrix.bits == 12) code += 256 * ((expert + row) % 16);  // each code then meets 16 scales
    // These would spoil their whole row, or are too large for a float.
    const bool nan_code = matrix.bits == 8 && code % 128 == 127;
    const bool huge = std::abs(published_value(format, code, expert, zero_point)) >= 0x1p128;
    if (nan_code || huge) code = format == WD_FORMAT_INT4 || format == WD_FORMAT_INT4_ZP ? zero_point : 0;
    values[row] = published_value(format, code, expert, zero_point);
    matrix.set_code(expert, row, column, matrix.bits == 16 ? code / 128 << 15 | expert << 7 | code % 128 : code);
  }
  return values;
}

// Expert b has scale byte b, and each token reads one column. x offsets half of the scale's exponent, which keeps
// every product among the normal floats.
TEST_P(Exact, EveryCodeUnderEveryScaleByte) {
  constexpr int kSide = 32;
  for (const Target target : kProjections) {
    const TestExperts experts =
        probe({.format = format(), .experts = 256, .hidden = kSide, .scale_dtype = WD_E8M0}, target);
    const Projection& matrix = experts.*target;
    const Layer layer(experts);
    const Tokens tokens = blank_tokens(layer, matrix.bits == 4 ? 256 : 256 * 8);
    Table want;
    for (int token = 0; token < tokens.spec.count; ++token) {
      const int byte = token % 256;
      const int column = (byte + token / 256 * 3) % kSide;
      const bool spoils_rows = format() == WD_FORMAT_INT4_ZP && byte > 250 && byte < 255;  // its other columns overflow
      for (int row = 0; row < kSide && spoils_rows; ++row) {
        for (int k = 0; k < kSide; ++k) matrix.set_code(byte, row, k, (byte + row / 2) % 16);
      }
      for (int row = 0; row < matrix.scales.rows; ++row) {
        std::fill_n(matrix.scales.at(byte, row), matrix.scales.row_bytes, byte);
      }
      const float x = format() == WD_FORMAT_NVFP4 ? 1 : std::ldexp(1.0F, (127 - byte) / 2);
      tokens.x.store(token, column, x);
      want.push_back(write_column(matrix, format(), byte, column, token / 256 * kSide));
      for (double& value : want.back()) value *= x;
    }
    Runner(variant(), layer).run(tokens);
    expect_pass(compare_exact(outputs_of(tokens), want),
                text(wd_format_name(format()), " ", name_of(target),
                     ", scale byte = token % 256, code = ", "token / 256 * 32 + column"));
  }
}

TEST_P(Exact, NanWeightSpoilsWhatItTouchesAndNoMore) {
  constexpr int kPlaces = 36;
  for (const Target target : kProjections) {
    const TestExperts experts =
        random_experts({.format = format(), .experts = kPlaces + 1, .hidden = 136, .intermediate = 136});
    const Projection& matrix = experts.*target;
    for (int expert = 0; expert < kPlaces; ++expert) {
      const int row = 135 - 3 * expert;
      if (matrix.bits == 4) {
        std::fill_n(matrix.scales.at(expert, row), dtype_bytes(matrix.scale_dtype), kPoison);
      } else if (matrix.bits == 12) {
        matrix.set_exceptions(expert, row, {{(135 + 33 * expert) % 136, expert % 2 == 0 ? 0xffff : 0x7f81}});
      } else {
        matrix.set_code(expert, row, (135 + 33 * expert) % 136, (1U << (matrix.bits - expert % 2)) - 1);
      }
    }
    const Layer layer(experts);
    const Tokens tokens = random_tokens(layer, {.count = kPlaces + 1, .top_k = 1});
    for (int token = 0; token <= kPlaces; ++token) tokens.set_ids(token, {token});
    check(Runner(variant(), layer), tokens);
    EXPECT_TRUE(std::isnan(tokens.y.load(0, 135))) << name_of(target);
  }
}

// The rows and columns that share a scale, as the public header gives them.
std::pair<int, int> published_block(wd_format format) {
  constexpr int kAll = WD_MAX_WIDTH;
  constexpr std::pair<int, int> kBlocks[] = {{kAll, kAll}, {1, 32}, {128, 128}, {1, kAll}, {kAll, kAll},
                                             {1, 32},      {1, 16}, {1, 128},   {1, 128},  {1, kAll}};
  return kBlocks[format];
}

TEST_P(Exact, SmallIntegersUnderADifferentScaleInEveryBlock) {
  const int side = width_for(format(), 264);
  const auto [block_rows, block_columns] = published_block(format());
  const float unit = format() == WD_FORMAT_BF16_PACKED ? 0.5F : 1;  // its codes are all under 2
  std::vector<uint32_t> codes;
  for (const float value : {-2.0F, -1.0F, 0.0F, 1.0F, 2.0F}) codes.push_back(code_of(format(), value * unit));
  for (const Target target : kProjections) {
    const TestExperts experts = probe({.format = format(), .experts = 2, .hidden = side}, target);
    const Projection& matrix = experts.*target;
    const Layer layer(experts);
    const Tokens tokens = blank_tokens(layer, 2);
    Random random(3);
    Table want(2, std::vector<double>(side));
    for (int expert = 0; expert < 2; ++expert) {
      for (int k = 0; k < side; ++k) tokens.x.store(expert, k, static_cast<float>(random.below(5) - 2));
      const std::vector<double> x = row_of(tokens.x, expert, side);
      for (int row = 0; row < side; ++row) {
        double sum = 0;
        for (int k = 0; k < side; ++k) {
          const int step = (expert * 5 + row / block_rows * 3 + k / block_columns) % 11;
          const float scale = matrix.bits == 16 ? 1 : static_cast<float>(1 << step) / 32;
          if (matrix.bits != 16 && k % block_columns == 0) {
            matrix.set_scale(expert, row / block_rows, k / block_columns, scale);
          }
          const int value = random.below(5) - 2;
          matrix.set_code(expert, row, k, codes[value + 2]);
          sum += value * x[k] * scale * unit;
        }
        want[expert][row] = target == &TestExperts::down ? sum : round_to(static_cast<float>(sum), WD_BF16);
      }
    }
    Runner(variant(), layer).run(tokens);
    expect_pass(compare_exact(outputs_of(tokens), want), text(wd_format_name(format()), " ", name_of(target)));
  }
}

TEST_P(Formulas, ScalesAreUsedAsStored) {
  for (const wd_format format : {WD_FORMAT_FP8_BLOCK, WD_FORMAT_INT4}) {
    const TestExperts experts = probe({.format = format, .experts = 1, .hidden = 256}, &TestExperts::down);
    const Layer layer(experts);
    const Tokens tokens = blank_tokens(layer, 2);
    for (const int block : {0, 1}) {
      experts.down.set_code(0, 0, 128 * block, code_of(format, 1));
      experts.down.set_scale(0, 0, block, block == 0 ? 0.0013F : 0.0019F);
      tokens.x.store(block, 128 * block, 1);
    }
    Runner(variant(), layer).run(tokens);
    EXPECT_EQ(tokens.y.load(0, 0), 0.0013F) << wd_format_name(format);
    EXPECT_EQ(tokens.y.load(1, 0), 0.0019F) << wd_format_name(format);
  }
}

// The grouped kernels carry a row's sums from one scale to the next, as their ratio.
TEST_P(Formulas, ARowsScalesMayBeZeroOrFarApart) {
  const std::vector<float> rising{0, 0x1p-130F, 0x1p-70F, 1, 0, 0x1p-30F, -0x1p20F, 0x1p-100F};
  const std::vector<float> falling{0x1p100F, 0x1p60F, 0x1p50F, 0x1p-10F, 0, 0, 1, 0x1p61F};
  const TestExperts experts = probe({.format = WD_FORMAT_FP8_BLOCK, .experts = 2, .hidden = 1024}, &TestExperts::down);
  const Layer layer(experts);
  const Tokens tokens = blank_tokens(layer, 16);
  Table want(16, std::vector<double>(1024));
  for (int token = 0; token < 16; ++token) {
    const int block = token / 2;
    const float scale = (token % 2 == 0 ? rising : falling)[block];
    const float x = token % 2 == 0 ? 0x1p50F : 1;
    experts.down.set_code(token % 2, 0, 128 * block, code_of(WD_FORMAT_FP8_BLOCK, 3));
    experts.down.set_scale(token % 2, 0, block, scale);
    tokens.x.store(token, 128 * block, x);
    want[token][0] = 3.0 * scale * x;
  }
  Runner(variant(), layer).run(tokens);
  expect_pass(compare_exact(outputs_of(tokens), want), "block = token / 2");
}

struct Neuron {
  float gate;
  float up;
  float routing_weight = 1;
};

// One neuron's output, with its two inputs taken from x.
float output_of(const Variant& variant, ExpertsSpec spec, Neuron neuron) {
  spec.experts = 1;
  spec.hidden = spec.intermediate = 32;
  const TestExperts experts = zero_experts(spec);
  const uint32_t one = code_of(spec.format, 1);
  if (spec.activation != WD_RELU2) experts.gate.set_code(0, 9, 0, one);
  experts.up.set_code(0, 9, 1, one);
  experts.down.set_code(0, 5, 9, one);
  const Layer layer(experts);
  const Tokens tokens = blank_tokens(layer, 1);
  tokens.x.store(0, 0, neuron.gate);
  tokens.x.store(0, 1, neuron.up);
  tokens.weights.store(0, 0, neuron.routing_weight);
  Runner(variant, layer).run(tokens);
  return tokens.y.load(0, 5);
}

TEST_P(Exact, ActivationsHaveTheirPublishedValues) {
  struct Expected {
    ExpertsSpec spec;
    Neuron neuron;
    double value;
  };
  const Expected cases[] = {
      {{}, {2, -3}, -5.284782},
      {{.layout = Layout::kGateFirst}, {2, -3}, -5.284782},
      {{.layout = Layout::kUpFirst}, {2, -3}, -5.284782},
      {{.layout = Layout::kInterleaved}, {2, -3}, -5.284782},
      {{}, {-3, 2}, -0.284555},
      {{}, {-200, 2}, 0},
      {{.limit = 10}, {20, -20}, -99.99546},
      {{.limit = 1}, {-3, 20}, -0.142278},  // the gate has no lower limit
      {{.alpha = 1.702F, .beta = 1, .limit = 7}, {20, -20}, -41.99972},
      {{.alpha = 1.702F, .beta = 1, .limit = 7}, {-1, 2}, -0.462613},
      {{.activation = WD_SWIGLU_CAPPED, .limit = 1}, {20, -20}, -1},
      {{.activation = WD_SWIGLU_CAPPED, .limit = 1}, {1.125F, 0.5F}, 0.424640},
      {{.activation = WD_GEGLU_TANH}, {1, 2}, 1.682384},
      {{.activation = WD_GEGLU_TANH}, {-3, 2}, -0.00727478},  // the exact GELU gives -0.0081
      {{.activation = WD_RELU2}, {0, 3}, 9},
      {{.activation = WD_RELU2}, {0, -3}, 0},
      {{}, {2, -3, 0.5F}, -2.642391},
      {{.weight_on_input = true}, {2, -3, 0.5F}, -1.096588},
  };
  for (Expected want : cases) {
    want.spec.format = format();
    EXPECT_NEAR(output_of(variant(), want.spec, want.neuron), want.value, std::abs(want.value) / 256)
        << describe(want.spec) << ", gate " << want.neuron.gate << ", up " << want.neuron.up;
  }
}

TEST_P(Formulas, BiasesAndGlobalScalesApplyInOrder) {
  const TestExperts experts =
      zero_experts({.format = WD_FORMAT_NVFP4, .experts = 1, .hidden = 16, .intermediate = 16, .bias_dtype = WD_F32});
  for (const auto& [target, global, bias] : {std::tuple{&TestExperts::gate, 0.01F, 1.0F},
                                             {&TestExperts::up, 0.1F, -13.0F},
                                             {&TestExperts::down, 4.0F, 7.0F}}) {
    (experts.*target).set_code(0, 0, 0, code_of(WD_FORMAT_NVFP4, 1));
    (experts.*target).set_global_scale(0, global);
    (experts.*target).set_bias(0, 0, bias);
  }
  const Layer layer(experts);
  const Tokens tokens = blank_tokens(layer, 1);
  tokens.x.store(0, 0, 100);
  tokens.weights.store(0, 0, 0.5F);
  Runner(variant(), layer).run(tokens);
  EXPECT_NEAR(tokens.y.load(0, 0), 0.5 * (4 * -5.284782 + 7), 0.04);  // gate 2, up -3
}

TEST_P(Formulas, ActivationsMayExceedTheRangeOfF16) {
  const TestExperts experts = zero_experts({.experts = 1});
  experts.gate.set_code(0, 0, 0, code_of(WD_FORMAT_BF16, 32));
  experts.up.set_code(0, 0, 0, code_of(WD_FORMAT_BF16, 32));
  experts.down.set_code(0, 0, 0, code_of(WD_FORMAT_BF16, 0x1p-10F));
  const Layer layer(experts);
  for (const wd_dtype dtype : {WD_BF16, WD_F16}) {
    const Tokens tokens = blank_tokens(layer, 1, dtype);
    tokens.x.store(0, 0, 16);
    Runner(variant(), layer).run(tokens);
    EXPECT_EQ(tokens.y.load(0, 0), 256) << dtype_name(dtype);
  }
}

TEST_P(Formulas, WiderInputsAreRoundedToTheNearestBf16) {
  const TestExperts experts = probe({.experts = 1, .hidden = 8}, &TestExperts::up);
  for (int row = 0; row < 8; ++row) experts.up.set_code(0, row, row, code_of(WD_FORMAT_BF16, 1));
  const Layer layer(experts);
  for (const wd_dtype dtype : {WD_F16, WD_F32}) {
    const Tokens tokens = blank_tokens(layer, 1, dtype);
    for (int k = 0; k < 8; ++k) tokens.x.store(0, k, 128 + 0.25F * static_cast<float>(k));
    Runner(variant(), layer).run(tokens);
    EXPECT_EQ(row_of(tokens.y, 0, 8), (std::vector<double>{128, 128, 128, 129, 129, 129, 130, 130}));
  }
}

}  // namespace
}  // namespace wd::test
