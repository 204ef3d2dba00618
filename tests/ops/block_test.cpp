// The order of a block's steps, and how the workspace is cut up, seen by a back end that computes nothing.
#include "ops/moe/block.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "cuda/plan.h"
#include "cuda/router/split.h"
#include "ops/moe/validate.h"
#include "support/layer.h"
#include "support/text.h"

namespace wd::test {
namespace {

class Recorder final : public Backend {
 public:
  std::string steps;

  Recorder(const Layer& layer, const TokensSpec& spec, bool returns_routing = true) {
    const LayerView view(layer, in_place);
    const Block block = checked_block(&view.block);
    const Tokens tokens = random_tokens(layer, spec);
    wd_batch batch = tokens.view(in_place);
    if (!returns_routing) batch.ids = batch.routing_weights = nullptr;
    workspace_.resize(most_workspace_bytes(block, spec.count, spec.top_k));
    run_block(*this, block, checked_batch(&batch, block), std::min(spec.count, decode_chunk_tokens(spec.top_k)),
              workspace_.data());
  }

  void convert(const ConvertStep& step) override {
    steps += "convert ";
    writes(step.to, step.tokens, step.columns);
  }
  void linear(const LinearStep& step) override {
    steps += "linear ";
    writes(step.out, step.tokens, step.outputs);
  }
  void select(const SelectStep& step) override {
    steps += "select ";
    writes(step.ids, step.tokens, step.top_k);
    writes(step.routing_weights, step.tokens, step.top_k);
  }
  void route(const RouteStep& step, Workspace& workspace) override {
    const LinearStep& logits = step.logits;
    writes(RouterSplit::take_partial_sums(logits.tokens, logits.outputs, workspace), logits.tokens,
           RouterSplit::most_token_sums(logits.outputs));
    Backend::route(step, workspace);
  }
  void experts(const ExpertsStep& routed, const std::optional<ExpertsStep>& shared, Workspace& workspace) override {
    if (shared) record(*shared, workspace);
    record(routed, workspace);
  }
  void record(const ExpertsStep& step, Workspace& workspace) {
    steps += text("experts:", step.tokens, "x", step.top_k, " ");
    EXPECT_EQ(reinterpret_cast<uintptr_t>(step.x.data) % 16, 0);
    writes(take_neurons(step, workspace), step.pairs(), step.experts.intermediate);
    writes(step.y, step.tokens, step.experts.hidden);
  }

  [[nodiscard]] int most_writes_to_a_byte() const { return *std::ranges::max_element(workspace_); }

 private:
  void writes(const Rows& rows, int count, int columns) {
    const size_t offset = reinterpret_cast<uintptr_t>(rows.data) - reinterpret_cast<uintptr_t>(workspace_.data());
    if (offset >= workspace_.size()) return;
    EXPECT_EQ((offset | rows.stride) % 16, 0);
    for (int row = 0; row < count; ++row) {
      for (int byte = 0; byte < columns * dtype_bytes(rows.dtype); ++byte)
        ++workspace_.at(offset + row * rows.stride + byte);
    }
  }

  Bytes workspace_;
};

TEST(BlockSteps, AlignedBf16IsReadInPlace) {
  const Layer layer(allocate_experts({}));
  EXPECT_EQ(Recorder(layer, {}).steps, "experts:4x2 ");
  EXPECT_EQ(Recorder(layer, {.padding = 8}).steps, "experts:4x2 ");
  EXPECT_EQ(Recorder(layer, {.padding = 1}).steps, "convert experts:4x2 ");
  EXPECT_EQ(Recorder(layer, {.offset = 1}).steps, "convert experts:4x2 ");
  EXPECT_EQ(Recorder(layer, {.x_dtype = WD_F16}).steps, "convert experts:4x2 ");
}

TEST(BlockSteps, DecodeChunksHoldAtMost64TokensAnd1024Pairs) {
  const Layer layer(allocate_experts({.hidden = 8, .intermediate = 8}));
  EXPECT_EQ(Recorder(layer, {.count = 129}).steps, "experts:64x2 experts:64x2 experts:1x2 ");
  EXPECT_EQ(Recorder(layer, {.count = 64, .top_k = 22}).steps, "experts:46x22 experts:18x22 ");
}

TEST(BlockSteps, BroughtLogitsSkipTheMatmul) {
  EXPECT_EQ(Recorder(Layer(RouterSpec{}), {}).steps, "select ");
  EXPECT_EQ(Recorder(Layer(RouterSpec{.hidden = 8}), {}).steps, "linear select ");
}

TEST(BlockSteps, ScratchTensorsAreAlignedAndApart) {
  const Layer layer = whole_block({.experts = 7, .hidden = 24, .intermediate = 40}, WD_FORMAT_BF16);
  for (const int count : {1, 5, 64}) {
    const Recorder recorder(layer, {.count = count, .top_k = 3, .x_dtype = WD_F32}, false);
    EXPECT_EQ(recorder.steps, text("linear select linear convert experts:", count, "x1 experts:", count, "x3 "));
    EXPECT_EQ(recorder.most_writes_to_a_byte(), 1);
  }
}

TEST(BlockSteps, TheRoutersSlicesCoverItsColumnsAndFitTheScratch) {
  for (int hidden = 8; hidden <= WD_MAX_WIDTH; hidden += hidden < 20000 ? 8 : 8008) {
    const RouterSplit split = RouterSplit::of(33, hidden);
    ASSERT_EQ(split.slices, ceil_div(hidden, split.slice_columns)) << hidden;
    ASSERT_LE(split.slices, RouterSplit::kMostSlices) << hidden;
    ASSERT_LE(split.warps, RouterSplit::kMostWarps) << hidden;
    const unsigned last_of_gate = split.gate_row() + RouterSplit::kRunExperts - 1;
    ASSERT_LT(split.sum_index(last_of_gate, split.slices - 1), RouterSplit::most_token_sums(33)) << hidden;
  }
}

}  // namespace
}  // namespace wd::test
