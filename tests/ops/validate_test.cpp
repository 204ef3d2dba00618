// What valid arguments become. The conformance suite covers the refusals.
#include "ops/moe/validate.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "support/layer.h"

namespace wd::test {
namespace {

Experts checked(const TestExperts& experts) {
  const LayerView view(Layer{experts}, in_place);
  return checked_block(&view.block).experts.value();
}

TEST(Validate, ZeroMeansTheDefault) {
  const Layer layer = whole_block({.format = WD_FORMAT_INT4_ZP, .bias_dtype = WD_BF16}, WD_FORMAT_BF16);
  const LayerView view(layer, in_place);
  const Block block = checked_block(&view.block);
  EXPECT_EQ(block.experts->activation.alpha, 1);
  EXPECT_TRUE(std::isinf(block.experts->activation.limit));
  EXPECT_EQ(block.experts->up.scale_dtype, WD_F32);
  EXPECT_EQ(block.experts->up.bias_dtype, WD_BF16);
  EXPECT_EQ(block.experts->up.block_columns_log2, 7);
  EXPECT_EQ(block.router->scale, 1);
  EXPECT_EQ(block.router->groups, 1);
  EXPECT_EQ(block.router->logit_dtype, WD_F32);

  const Tokens tokens = random_tokens(layer, {.top_k = 3});
  const wd_batch given = tokens.view(in_place);
  const Batch batch = checked_batch(&given, block);
  EXPECT_EQ(batch.x.stride, 512);
  EXPECT_EQ(batch.ids.stride, 12);
  EXPECT_EQ(batch.routing_weights.dtype, WD_F32);
  EXPECT_EQ(batch.y.dtype, WD_BF16);
}

TEST(Validate, PackedStridesRoundPartBlocksUp) {
  struct Expected {
    wd_format format;
    int64_t weight_row, scale_row, scale_expert;
  };
  for (const Expected& want : {Expected{WD_FORMAT_BF16, 528, 0, 0},
                               {WD_FORMAT_MXFP8, 264, 9, 136 * 9},
                               {WD_FORMAT_FP8_BLOCK, 264, 12, 24},
                               {WD_FORMAT_FP8_CHANNEL, 264, 4, 136 * 4},
                               {WD_FORMAT_FP8_TENSOR, 264, 4, 4},
                               {WD_FORMAT_MXFP4, 132, 9, 136 * 9},
                               {WD_FORMAT_NVFP4, 132, 17, 136 * 17},
                               {WD_FORMAT_INT4_ZP, 132, 12, 136 * 12}}) {
    SCOPED_TRACE(wd_format_name(want.format));
    const Matrix up = checked(allocate_experts({.format = want.format, .hidden = 264, .intermediate = 136})).up;
    EXPECT_EQ(up.weights.row_stride, want.weight_row);
    EXPECT_EQ(up.weights.expert_stride, 136 * want.weight_row);
    EXPECT_EQ(up.scales.row_stride, want.scale_row);
    EXPECT_EQ(up.scales.expert_stride, want.scale_expert);
    EXPECT_EQ(up.zero_points.expert_stride, want.format == WD_FORMAT_INT4_ZP ? 17 * 12 : 0);
  }
}

TEST(Validate, ShardOffsetFallsOnTheNeuronAxis) {
  const TestExperts whole = allocate_experts({.format = WD_FORMAT_FP8_BLOCK, .intermediate = 768});
  const Experts shard = checked(compacted(neuron_shard(whole, 480, 96)));
  EXPECT_EQ(shard.gate.row_offset, 96);
  EXPECT_EQ(shard.gate.column_offset, 0);
  EXPECT_EQ(shard.down.row_offset, 0);
  EXPECT_EQ(shard.down.column_offset, 96);
  EXPECT_EQ(shard.down.block_column(31), 0);
  EXPECT_EQ(shard.down.block_column(32), 1);
  EXPECT_EQ(shard.down.scales.row_stride, 8);  // 96 neurons that touch two blocks
  EXPECT_EQ(shard.up.scales.expert_stride, 16);
}

TEST(Validate, PackedExpertStrideMayPassFourGibibytes) {
  const Layer layer(allocate_experts({.experts = 1}));
  LayerView view(layer, in_place);
  view.experts.hidden = view.experts.intermediate = WD_MAX_WIDTH;
  EXPECT_EQ(checked_block(&view.block).experts->down.weights.expert_stride, int64_t{1} << 41);
}

// Whenever a placement of y is accepted, it is x itself or shares no byte with it.
TEST(Validate, AcceptedOutputsNeverPartlyOverlapTheInput) {
  constexpr int kRowBytes = 16;
  constexpr int kStart = 128;
  const Layer layer(allocate_experts({.hidden = 8, .intermediate = 8}));
  const LayerView view(layer, in_place);
  const Block block = checked_block(&view.block);
  const Tokens tokens = random_tokens(layer, {.count = 3});
  Bytes memory(3 * kStart);
  int accepted = 0;
  for (const auto& [x_stride, y_stride] : {std::pair{16, 16}, {32, 32}, {40, 40}, {16, 32}, {48, 16}}) {
    for (int shift = -kStart; shift <= kStart; shift += 2) {
      wd_batch batch = tokens.view(in_place);
      batch.x = &memory[kStart];
      batch.y = &memory[kStart + shift];
      batch.x_stride = x_stride;
      batch.y_stride = y_stride;
      try {
        checked_batch(&batch, block);
      } catch (const Error&) {
        continue;
      }
      ++accepted;
      if (shift == 0 && x_stride == y_stride) continue;
      for (int pair = 0; pair < 9; ++pair) {
        EXPECT_GE(std::abs(shift + pair / 3 * y_stride - pair % 3 * x_stride), kRowBytes)
            << "strides " << x_stride << " and " << y_stride << ", shift " << shift;
      }
    }
  }
  EXPECT_GT(accepted, 100);
}

}  // namespace
}  // namespace wd::test
