// A bad argument is refused by name before anything runs, and structs from other releases are understood.
#include <gmock/gmock.h>

#include <algorithm>
#include <cstddef>
#include <thread>

#include "support/fixture.h"

namespace wd::test {
namespace {

using testing::HasSubstr;

WD_SUITE(Refusals, each_variant());

// A valid call of wd_block_forward, for a test to spoil.
struct Arguments {
  Runner runner;
  Call call;
  wd_context& context = call.context;
  wd_batch& batch = call.batch;
  wd_block& block = runner.view.block;
  wd_router& router = runner.view.router;
  wd_experts& experts = runner.view.experts;
  wd_experts& shared = runner.view.shared;
  wd_projection& gate = runner.view.projections[0];
  wd_projection& up = runner.view.projections[1];
  wd_projection& down = runner.view.projections[2];

  explicit Arguments(const Variant& variant)
      : runner(variant,
               whole_block({.format = WD_FORMAT_INT4_ZP, .hidden = 64, .intermediate = 32, .bias_dtype = WD_BF16},
                           WD_FORMAT_BF16)),
        call(runner, random_tokens(runner.layer, {})) {}

  [[nodiscard]] wd_status forward() const { return wd_block_forward(&context, &block, &batch); }
};

template <class T>
void shift(T*& pointer, int bytes) {
  pointer = reinterpret_cast<T*>(in_place(pointer) + bytes);
}

struct Refusal {
  const char* message;
  void (*spoil)(Arguments&);
  wd_status status = WD_INVALID_ARGUMENT;
};

#define WD_SPOIL(statements) [](Arguments& a) { statements; }

constexpr Refusal kRefusals[] = {
    {"context.size is 0", WD_SPOIL(a.context.size = 0)},
    {"context.device is 2", WD_SPOIL(a.context.device = 2)},
    {"context.kernel is -1", WD_SPOIL(a.context.kernel = -1)},
    {"context.threads is -1", WD_SPOIL(a.context.threads = -1)},
    {"context.workspace is null", WD_SPOIL(a.context.workspace = nullptr)},
    {"context.workspace must be aligned to 16", WD_SPOIL(shift(a.context.workspace, 8))},
    {"context.workspace_bytes is", WD_SPOIL(--a.context.workspace_bytes)},
    {"context.tuning", WD_SPOIL(a.context.tuning = "no_such_knob=1")},

    {"block.size is 1048576", WD_SPOIL(a.block.size = 1 << 20)},
    {"experts is null", WD_SPOIL(a.block.experts = nullptr)},
    {"block.shared_gate is set, but block.shared is null", WD_SPOIL(a.block.shared = nullptr)},
    {"block.shared_gate_dtype is I32", WD_SPOIL(a.block.shared_gate_dtype = WD_I32)},
    {"shared.num_experts is 2", WD_SPOIL(a.shared.num_experts = 2)},
    {"shared.hidden is 32", WD_SPOIL(a.shared.hidden = 32)},
    {"shared.down is null", WD_SPOIL(a.shared.down = nullptr)},
    {"shared.up.scales is set, but bf16 has no scales", WD_SPOIL(a.shared.up = &a.up)},

    {"experts.size is 0", WD_SPOIL(a.experts.size = 0)},
    {"experts.num_experts is 0", WD_SPOIL(a.experts.num_experts = 0)},
    {"experts.num_experts is 1025", WD_SPOIL(a.experts.num_experts = WD_MAX_EXPERTS + 1)},
    {"experts.hidden is 60; it must be a multiple of 8", WD_SPOIL(a.experts.hidden = 60)},
    {"experts.intermediate is -8", WD_SPOIL(a.experts.intermediate = -8)},
    {"experts.intermediate is 1048584", WD_SPOIL(a.experts.intermediate = WD_MAX_WIDTH + 8)},
    {"format 99 is unknown", WD_SPOIL(a.experts.format = 99), WD_UNSUPPORTED},
    {"group_size is 48", WD_SPOIL(a.experts.group_size = 48)},
    {"group_size is 16", WD_SPOIL(a.experts.group_size = 16)},
    {"experts.activation 4 is unknown", WD_SPOIL(a.experts.activation = 4), WD_UNSUPPORTED},
    {"experts.alpha is nan", WD_SPOIL(a.experts.alpha = kNan)},
    {"experts.beta is inf", WD_SPOIL(a.experts.beta = kInfinity)},
    {"experts.limit is -1", WD_SPOIL(a.experts.limit = -1)},
    {"experts.limit is nan", WD_SPOIL(a.experts.limit = kNan)},
    {"experts.gate is null", WD_SPOIL(a.experts.gate = nullptr)},
    {"experts.gate is set, but the activation has no gate", WD_SPOIL(a.experts.activation = WD_RELU2)},
    {"experts.expert_map_size is 0", WD_SPOIL(a.experts.expert_map = static_cast<int32_t*>(a.batch.ids))},

    {"experts.up.size is 8", WD_SPOIL(a.up.size = 8)},
    {"experts.up.weights is null", WD_SPOIL(a.up.weights = nullptr)},
    {"experts.down.weights must be aligned to 4", WD_SPOIL(shift(a.down.weights, 2))},
    {"experts.gate.row_stride is 16", WD_SPOIL(a.gate.row_stride = 16)},
    {"experts.gate.row_stride is 34", WD_SPOIL(a.gate.row_stride = 34)},
    {"experts.gate.row_stride is 2147483648", WD_SPOIL(a.gate.row_stride = int64_t{1} << 31)},
    {"experts.up.expert_stride is -1024", WD_SPOIL(a.up.expert_stride = -1024)},
    {"experts.up.expert_stride is 9223372036854775804", WD_SPOIL(a.up.expert_stride = INT64_MAX - 3)},
    {"experts.down.scales is null", WD_SPOIL(a.down.scales = nullptr)},
    {"experts.down.scales must be aligned to 4", WD_SPOIL(shift(a.down.scales, 2))},
    {"experts.down.scale_row_stride is 2", WD_SPOIL(a.down.scale_row_stride = 2)},
    {"experts.down.scale_dtype is E4M3", WD_SPOIL(a.down.scale_dtype = WD_E4M3)},
    {"scale_dtype differ", WD_SPOIL(a.gate.scale_dtype = WD_BF16)},
    {"experts.gate.scale_dtype is F32; it must be E8M0",
     WD_SPOIL(a.experts.format = WD_FORMAT_MXFP4; a.gate.zero_points = nullptr; a.gate.scale_dtype = WD_F32)},
    {"experts.up.zero_points is null", WD_SPOIL(a.up.zero_points = nullptr)},
    {"experts.gate.zero_points is set, but int4 has no zero points", WD_SPOIL(a.experts.format = WD_FORMAT_INT4)},
    {"experts.down.shard_offset is 4", WD_SPOIL(a.down.shard_offset = 4)},
    {"experts.down.shard_offset is -8", WD_SPOIL(a.down.shard_offset = -8)},
    {"experts.up.bias_dtype is 77", WD_SPOIL(a.up.bias_dtype = 77)},
    {"experts.up.bias must be aligned to 2", WD_SPOIL(shift(a.up.bias, 1))},

    {"router.size is 0", WD_SPOIL(a.router.size = 0)},
    {"router.num_experts is 1025", WD_SPOIL(a.router.num_experts = 1025)},
    {"router.num_experts is 7, but the experts take 8", WD_SPOIL(a.router.num_experts = 7)},
    {"router.hidden is 32, but experts.hidden is 64", WD_SPOIL(a.router.hidden = 32)},
    {"router.weights and batch.logits are both null", WD_SPOIL(a.router.weights = nullptr)},
    {"router.row_stride is 64", WD_SPOIL(a.router.row_stride = 64)},
    {"router.dtype is E4M3", WD_SPOIL(a.router.dtype = WD_E4M3)},
    {"router.logit_dtype is I32", WD_SPOIL(a.router.logit_dtype = WD_I32)},
    {"router.scoring 5 is unknown", WD_SPOIL(a.router.scoring = 5), WD_UNSUPPORTED},
    {"router.scale is inf", WD_SPOIL(a.router.scale = kInfinity)},
    {"router.num_groups is 33", WD_SPOIL(a.router.num_groups = 33)},
    {"router.num_experts is 8; it must be a multiple of 3", WD_SPOIL(a.router.num_groups = 3)},
    {"router.kept_groups is 0", WD_SPOIL(a.router.num_groups = 2)},
    {"router.group_score 2 is unknown", WD_SPOIL(a.router.group_score = 2), WD_UNSUPPORTED},
    {"each group has one expert",
     WD_SPOIL(a.router.num_groups = a.router.kept_groups = 8; a.router.group_score = WD_GROUP_TOP2_SUM)},
    {"takes no selection_bias", WD_SPOIL(a.router.scoring = WD_SCORE_TOPK_SOFTMAX;
                                         a.router.selection_bias = static_cast<float*>(a.batch.routing_weights))},

    {"batch.size is 0", WD_SPOIL(a.batch.size = 0)},
    {"batch.tokens is -1", WD_SPOIL(a.batch.tokens = -1)},
    {"batch.top_k is 0", WD_SPOIL(a.batch.top_k = 0)},
    {"batch.top_k is 33", WD_SPOIL(a.batch.top_k = WD_MAX_TOP_K + 1)},
    {"batch.top_k is 9, but the router chooses among 8", WD_SPOIL(a.batch.top_k = 9)},
    {"batch.top_k is 2, but the router chooses among 1", WD_SPOIL(a.router.num_groups = 8; a.router.kept_groups = 1)},
    {"batch.x is null", WD_SPOIL(a.batch.x = nullptr)},
    {"batch.x must be aligned to 2", WD_SPOIL(shift(a.batch.x, 1))},
    {"batch.x_stride is 64", WD_SPOIL(a.batch.x_stride = 64)},
    {"batch.x_dtype is I64", WD_SPOIL(a.batch.x_dtype = WD_I64)},
    {"batch.ids is null", WD_SPOIL(a.block.router = nullptr; a.batch.ids = nullptr)},
    {"batch.ids_dtype is F32", WD_SPOIL(a.batch.ids_dtype = WD_F32)},
    {"batch.ids_stride is 10", WD_SPOIL(a.batch.ids_stride = 10)},
    {"batch.routing_weights is null", WD_SPOIL(a.block.router = nullptr; a.batch.routing_weights = nullptr)},
    {"batch.routing_weights_dtype is -1", WD_SPOIL(a.batch.routing_weights_dtype = -1)},
    {"batch.logits is set, but there is no router", WD_SPOIL(a.block.router = nullptr; a.batch.logits = a.batch.x)},
    {"batch.logits_stride is 4", WD_SPOIL(a.batch.logits = a.batch.x; a.batch.logits_stride = 4)},
    {"batch.y is null", WD_SPOIL(a.batch.y = nullptr)},
    {"batch.y_stride is -128", WD_SPOIL(a.batch.y_stride = -128)},
    {"batch.y overlaps batch.x", WD_SPOIL(a.batch.y = in_place(a.batch.x) + 128)},
    {"batch.y overlaps batch.x", WD_SPOIL(a.batch.y = in_place(a.batch.x) + 2)},
    {"batch.y overlaps batch.x", WD_SPOIL(a.batch.y = in_place(a.batch.x); a.batch.y_dtype = WD_F32)},
};

TEST_P(Refusals, NameTheArgumentAndRunNothing) {
  for (const Refusal& refusal : kRefusals) {
    Arguments arguments(variant());
    const size_t before = hash_of(arguments.call.tokens.buffers);
    refusal.spoil(arguments);
    const wd_status status = arguments.forward();
    const bool named = std::string(wd_last_error()).find(refusal.message) != std::string::npos;
    expect_pass(status == refusal.status && named ? "" : text("status ", status, ", ", wd_last_error()),
                refusal.message);
    arguments.call.finish();
    expect_pass(hash_of(arguments.call.tokens.buffers) == before ? "" : "outputs were written", refusal.message);
  }
}

TEST_P(Refusals, NullStructsAreNamed) {
  const Arguments a(variant());
  const auto message = [](wd_status status) {
    return std::string(status == WD_INVALID_ARGUMENT ? wd_last_error() : "");
  };
  EXPECT_EQ(message(wd_block_forward(nullptr, &a.block, &a.batch)), "context is null");
  EXPECT_EQ(message(wd_block_forward(&a.context, nullptr, &a.batch)), "block is null");
  EXPECT_EQ(message(wd_block_forward(&a.context, &a.block, nullptr)), "batch is null");
  EXPECT_EQ(message(wd_experts_forward(&a.context, nullptr, &a.batch)), "experts is null");
  EXPECT_EQ(message(wd_route(&a.context, nullptr, &a.batch)), "router is null");
  EXPECT_EQ(message(wd_workspace_bytes(&a.block, 1, 1, nullptr)), "bytes is null");
}

// An older header ends sooner. What lies past its size is not the struct's, and must not be read.
TEST_P(Refusals, ShorterStructsTakeDefaults) {
  const Runner runner(variant(), Layer(ExpertsSpec{}));
  Call call(runner, random_tokens(runner.layer, {}));
  LayerView view(runner.layer, runner.weights.relocator());
  const auto shorten = [](auto& value, size_t size) {
    std::fill(in_place(&value) + size, in_place(&value + 1), kPoison);
    value.size = size;
  };
  shorten(call.batch, offsetof(wd_batch, y_stride));
  shorten(view.block, offsetof(wd_block, shared));
  shorten(view.experts, offsetof(wd_experts, expert_map));
  for (wd_projection& projection : view.projections) shorten(projection, offsetof(wd_projection, expert_stride));
  wd_context context = call.context;
  shorten(context, offsetof(wd_context, threads));
  ASSERT_EQ(wd_block_forward(&context, &view.block, &call.batch), WD_OK) << wd_last_error();
  call.finish();
  expect_oracle(runner.layer, call.tokens);
}

TEST_P(Refusals, LongerStructsWorkUntilTheyUseANewField) {
  const Arguments a(variant());
  struct {
    wd_batch known;
    int64_t added;
  } newer{a.batch, 1};
  newer.known.size = sizeof newer;
  EXPECT_EQ(wd_block_forward(&a.context, &a.block, &newer.known), WD_UNSUPPORTED);
  EXPECT_THAT(wd_last_error(), HasSubstr("batch sets fields that this release does not know"));
  newer.added = 0;
  ASSERT_EQ(wd_block_forward(&a.context, &a.block, &newer.known), WD_OK) << wd_last_error();
  a.call.finish();
  expect_oracle(a.runner.layer, a.call.tokens);
}

TEST(Library, EachThreadHasItsOwnLastError) {
  int32_t format = 0;
  EXPECT_EQ(wd_format_from_name("fp3", &format), WD_UNSUPPORTED);
  std::thread([] { EXPECT_EQ(wd_format_from_name(nullptr, nullptr), WD_INVALID_ARGUMENT); }).join();
  EXPECT_THAT(wd_last_error(), HasSubstr("'fp3' is unknown; the formats are bf16, mxfp8"));
}

TEST(Library, FormatNamesRoundTrip) {
  int32_t count = 0;
  for (; wd_format_name(count) != nullptr; ++count) {
    int32_t format = -1;
    EXPECT_EQ(wd_format_from_name(wd_format_name(count), &format), WD_OK);
    EXPECT_EQ(format, count);
  }
  EXPECT_GT(count, WD_FORMAT_INT4_ZP);
  EXPECT_EQ(wd_format_name(-1), nullptr);
}

TEST(Library, WorkspaceStopsGrowingAndMayExceedTwoGibibytes) {
  const wd_experts experts{
      .size = sizeof experts, .num_experts = 8, .hidden = WD_MAX_WIDTH, .intermediate = WD_MAX_WIDTH};
  const wd_block block{.size = sizeof block, .experts = &experts};
  const auto bytes = [&](int64_t tokens) {
    size_t result = 0;
    EXPECT_EQ(wd_workspace_bytes(&block, tokens, 16, &result), WD_OK) << wd_last_error();
    return result;
  };
  for (int tokens = 1; tokens <= 64; ++tokens) EXPECT_GE(bytes(tokens), bytes(tokens - 1));
  EXPECT_EQ(bytes(INT32_MAX), bytes(8192));
  EXPECT_GT(bytes(64), size_t{1} << 31);
}

}  // namespace
}  // namespace wd::test
