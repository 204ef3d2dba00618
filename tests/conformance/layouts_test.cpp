// Strides, alignment, dtypes, aliasing, and the ends of buffers.
#include <algorithm>

#include "support/fixture.h"
#include "support/spread.h"

namespace wd::test {
namespace {

WD_SUITE(Layouts, each_format());
WD_SUITE(Batches, each_variant());
WD_SUITE(SparseOffsets, each_format(variants_on(WD_DEVICE_CPU)));  // a GPU needs the memory: see tests/large

ExpertsSpec small_spec(wd_format format) { return {.format = format, .experts = 3, .hidden = 160, .intermediate = 96}; }

TEST_P(Layouts, FusedAndInterleavedViewsAreReadInPlace) {
  for (const Layout layout : {Layout::kGateFirst, Layout::kUpFirst, Layout::kInterleaved, Layout::kExpertsInside}) {
    ExpertsSpec spec = small_spec(format());
    spec.layout = layout;
    spec.global_scales = true;
    spec.bias_dtype = WD_BF16;
    check(Layer(spec), {});
  }
}

TEST_P(Layouts, PaddedAndMisalignedRows) {
  for (const auto& [padding, offset] : {std::pair{16, 0}, {0, 16}, {8, 0}, {0, 8}, {4, 0}, {0, 4}}) {
    ExpertsSpec spec = small_spec(format());
    spec.padding = padding;
    spec.offset = offset;
    spec.global_scales = true;
    spec.bias_dtype = WD_F16;
    check(Layer(spec), {});
  }
}

TEST_P(Layouts, GateAndUpMayBeLaidOutDifferently) {
  ExpertsSpec spec = small_spec(format());
  const TestExperts packed = random_experts(spec);
  spec.padding = spec.offset = 4;
  spec.global_scales = true;
  spec.bias_dtype = WD_F32;
  const TestExperts odd = random_experts(spec);
  for (const auto projection : kProjections) {
    TestExperts mixed = packed;
    mixed.*projection = odd.*projection;
    mixed.buffers.share(odd.buffers);
    check(Layer(mixed), {});
  }
}

TEST_P(Layouts, EveryScaleAndBiasDtype) {
  for (const wd_dtype dtype : {WD_F32, WD_BF16, WD_F16, WD_E8M0}) {
    ExpertsSpec spec = small_spec(format());
    spec.scale_dtype = dtype;
    spec.bias_dtype = dtype == WD_E8M0 ? WD_DTYPE_DEFAULT : dtype;
    spec.offset = dtype == WD_F32 ? 0 : 16;
    check(Layer(spec), {});
  }
}

TEST_P(Layouts, EveryActivation) {
  for (const wd_activation activation : {WD_SWIGLU, WD_GEGLU_TANH, WD_RELU2}) {
    for (const bool on_input : {false, true}) {
      check(Layer(ExpertsSpec{.format = format(),
                              .experts = 2,
                              .hidden = 136,
                              .intermediate = on_input ? 56 : 64,
                              .bias_dtype = WD_F32,
                              .activation = activation,
                              .beta = on_input ? 0.5F : 0,
                              .limit = on_input ? 1.0F : 0,
                              .weight_on_input = on_input}),
            {.count = on_input ? 35 : 3});
    }
  }
}

TEST_P(Layouts, NothingIsTouchedPastEitherEnd) {
  const ExpertsSpec specs[] = {
      {.format = format(), .experts = 7, .hidden = 32, .intermediate = 32},
      {.format = format(), .experts = 1, .hidden = 264, .intermediate = 136, .bias_dtype = WD_BF16},
      {.format = format(),
       .experts = 3,
       .hidden = 40,
       .intermediate = 24,
       .bias_dtype = WD_F32,
       .activation = WD_RELU2}};
  for (const ExpertsSpec& spec : specs) {
    const Layer layer(spec);
    const Tokens tokens = random_tokens(layer, {.count = 3, .top_k = 3});
    tokens.set_ids(2, {0, -1, spec.experts - 1});
    check(Runner(variant(), layer, Fence::kPageEnd), tokens);
    if (spec.experts == 7) check(Runner(variant(), layer, Fence::kPageStart), clone(tokens));
  }
}

TEST_P(Batches, EveryInt4GroupSize) {
  for (const wd_format format : {WD_FORMAT_INT4, WD_FORMAT_INT4_ZP}) {
    for (const int group_size : {32, 64, 128, 256, 1024, -1}) {
      check(Layer(ExpertsSpec{
                .format = format, .experts = 2, .hidden = 544, .intermediate = 288, .group_size = group_size}),
            {.count = 2, .top_k = 1});
    }
  }
}

TEST_P(Batches, BlockTouchesNothingPastEitherEnd) {
  for (const int experts : {1, 7, 40, 60}) {
    Layer layer(ExpertsSpec{.experts = experts, .hidden = 40, .intermediate = 8});
    layer.add_router({.experts = experts,
                      .hidden = experts == 60 ? 0 : 40,
                      .logit_bias = true,
                      .selection_bias = true,
                      .scoring = WD_SCORE_SIGMOID});
    layer.add_shared(random_experts({.experts = 1, .hidden = 40, .intermediate = 24}));
    layer.add_shared_gate(WD_BF16);
    check(layer, {.count = 5, .top_k = experts == 1 ? 1 : 3}, experts == 40 ? Fence::kPageStart : Fence::kPageEnd);
  }
}

TEST_P(Batches, EveryDtype) {
  const Runner runner(variant(), Layer(ExpertsSpec{}));
  for (const wd_dtype x : {WD_BF16, WD_F16, WD_F32}) {
    for (const wd_dtype y : {WD_BF16, WD_F16, WD_F32}) {
      const wd_dtype ids = x == y ? WD_I32 : WD_I64;
      check(runner, random_tokens(runner.layer, {.x_dtype = x, .y_dtype = y, .ids_dtype = ids, .weights_dtype = x}));
    }
  }
}

// Padding 6 makes ids and weights the first two columns of eight; offset 1 moves x by two bytes.
TEST_P(Batches, StridesAndOffsetsChangeNoBits) {
  for (const Layer& layer :
       {Layer(ExpertsSpec{.intermediate = 32}), whole_block({.intermediate = 32}, WD_FORMAT_BF16)}) {
    const Runner runner(variant(), layer);
    for (const int count : {1, 66}) {
      const Tokens packed = random_tokens(layer, {.count = count});
      check(runner, packed);
      for (const auto& [padding, offset] : {std::pair{6, 0}, {8, 0}, {0, 1}, {1, 8}}) {
        const Tokens strided = random_tokens(layer, {.count = count, .padding = padding, .offset = offset});
        runner.run(strided);
        expect_pass(compare_bits(strided, packed), describe(layer, strided));
      }
    }
    EXPECT_TRUE(runner.weights_unchanged());
  }
}

TEST_P(Batches, OutputMayBeTheInputOrLieBesideIt) {
  for (const Layer& layer :
       {Layer(ExpertsSpec{.intermediate = 32}), whole_block({.intermediate = 32}, WD_FORMAT_BF16)}) {
    const Runner runner(variant(), layer);
    for (const auto& [count, dtype] : {std::pair{1, WD_BF16}, {66, WD_BF16}, {5, WD_F32}}) {
      const TokensSpec spec{.count = count, .x_dtype = dtype, .y_dtype = dtype};
      const Tokens apart = random_tokens(layer, spec);
      runner.run(apart);
      Tokens same = random_tokens(layer, spec);
      same.y = same.x;
      runner.run(same);
      expect_pass(compare_bits(same, apart), "y = x, " + describe(layer, same));

      Tokens beside = random_tokens(layer, spec);
      const int64_t row_bytes = beside.x.stride;
      beside.x = {beside.buffers.add(2 * row_bytes * count), 2 * row_bytes, dtype};
      beside.y = {beside.x.data + row_bytes, 2 * row_bytes, dtype};
      for (int token = 0; token < count; ++token) std::copy_n(apart.x.at(token, 0), row_bytes, beside.x.at(token, 0));
      runner.run(beside);
      expect_pass(compare_bits(beside, apart), "y beside x, " + describe(layer, beside));
    }
  }
}

TEST_P(SparseOffsets, ExpertsPastFourGibibytes) {
  const Layer layer(ExpertsSpec{.format = format(), .experts = 4, .hidden = 64, .bias_dtype = WD_BF16});
  const Tokens tokens = random_tokens(layer, {.count = 1, .top_k = 4});
  run_spread_experts(variant(), layer, tokens, {0, 255, 256, 511}, 512);
  expect_oracle(layer, tokens);
}

TEST_P(SparseOffsets, TokensPastFourGibibytes) {
  const Runner runner(variant(), whole_block({.format = format(), .hidden = 32, .intermediate = 32}, format()));
  const Tokens tokens = random_tokens(runner.layer, {.count = 66});
  run_spread_tokens(runner, tokens, int64_t{1} << 27);
  expect_oracle(runner.layer, tokens);
}

}  // namespace
}  // namespace wd::test
