// Calls among other work: busy streams, other calls, early-signalling producers and small contexts.
#include "support/cuda/streams.h"

#include <gmock/gmock.h>

#include <future>

#include "cuda/runtime/check.h"
#include "support/fixture.h"
#include "support/gpu.h"

namespace wd::test {
namespace {

WD_SUITE(Streams, each_variant(variants_on(WD_DEVICE_CUDA)));
WD_SUITE(TwoGpus, each_variant(wd_cuda_device_count() > 1 ? variants_on(WD_DEVICE_CUDA) : std::vector<Variant>{}));

TEST_P(Streams, ThousandsOfRunsBesideABusyStreamGiveTheSameBits) {
  const bool whole_ring = std::string_view(variant().name) == "gpu_ring";  // whose blocks wait for each other
  const Runner runner(variant(), Layer(ExpertsSpec{.experts = 16, .hidden = 512, .intermediate = 256}));
  const Tokens tokens = random_tokens(runner.layer, {.count = 8, .top_k = 8, .y_dtype = WD_F32});
  check(runner, tokens);
  const Stream busy = make_stream();
  expect_pass(repeat(runner, tokens, whole_ring ? 10000 : 1000, busy), describe(runner.layer, tokens));
  wait_for_gpu(busy.get(), "the hog");
}

TEST_P(Streams, TwoThreadsOnTwoStreamsGiveTheSerialResults) {
  const Runner runner(variant(), Layer(ExpertsSpec{.format = WD_FORMAT_FP8_BLOCK}));
  const Tokens first = random_tokens(runner.layer, {.count = 9});
  const Tokens second = random_tokens(runner.layer, {.count = 2, .seed = 2});
  check(runner, first);
  check(runner, second);
  auto other = std::async(std::launch::async, [&] { return repeat(runner, second, 5000); });
  expect_pass(repeat(runner, first, 5000), "the first stream");
  expect_pass(other.get(), "the second stream");
}

// The producer lets our kernels start while everything they need is still poison, and at last overwrites y too.
TEST_P(Streams, NothingIsReadOrWrittenBeforeTheProducerEnds) {
  const ExpertsSpec spec{.format = WD_FORMAT_NVFP4, .experts = 4, .bias_dtype = WD_BF16};
  Layer mapped(spec);
  mapped.add_expert_map({3, 2, -1, 1, 0});
  const Layer router(RouterSpec{.experts = 40, .selection_bias = true});
  const Stream stream = make_stream();
  for (const Layer& layer : {Layer(spec), mapped, whole_block(spec, WD_FORMAT_INT4_ZP), router}) {
    for (const wd_dtype dtype : {WD_BF16, WD_F32}) {
      const Runner runner(variant(), layer);
      const Tokens want = random_tokens(layer, {.count = 3, .x_dtype = dtype});
      Call call(runner, clone(want));
      call.context.stream = stream.get();
      check(runner, want);

      Buffers inputs = layer.buffers;
      inputs.share(call.tokens.buffers);
      const Mirror source(WD_DEVICE_CUDA, inputs, Fence::kExact);
      std::vector<Region> targets = runner.weights.regions();
      targets.insert(targets.end(), call.tensors.regions().begin(), call.tensors.regions().end());
      for (int run = 0; run < 2; ++run) {
        for (const Region& target : targets) target.poison();
        launch_late_copy(stream, targets, source.regions());
        call.launch();
        call.finish();
        expect_pass(compare_bits(call.tokens, want), call.description());
      }
    }
  }
}

TEST_P(Streams, GridNeedNotBeResident) {
  static const Stream& confined = *new Stream(make_confined_stream());  // kept, since a context is slow to make
  const Runner runner(variant(), whole_block({.hidden = 2304, .intermediate = 64}, WD_FORMAT_BF16));
  const Tokens want = random_tokens(runner.layer, {.count = 9});
  Call call(runner, clone(want));
  check(runner, want);
  call.context.stream = confined.get();
  call.launch();
  call.finish();
  expect_pass(compare_bits(call.tokens, want), call.description());
}

TEST_P(Streams, PlannersOwnChoiceIsRight) {
  Variant chosen = invariant(variant());
  chosen.kernel = WD_KERNEL_AUTO;
  chosen.tuning = nullptr;
  chosen.plans = "*";
  for (const int width : {32, 256}) {
    const Runner runner(chosen, Layer(ExpertsSpec{.hidden = width, .intermediate = width}));
    const Tokens all = random_tokens(runner.layer, {.count = 65, .y_dtype = WD_F32});
    check(runner, all);
    const Tokens one = pick(all, {7});
    runner.run(one);
    expect_pass(compare_bits(one, all, {7}), describe(runner.layer, one));
  }
}

// Leaves each tensor in host memory in turn.
TEST_P(Streams, HostPointersAreRefusedAndLeaveTheGpuUsable) {
  Layer layer(ExpertsSpec{.format = WD_FORMAT_INT4_ZP, .global_scales = true, .bias_dtype = WD_BF16});
  layer.add_expert_map({7, 6, 5, 4, 3, 2, 1, 0});
  layer.add_router({.hidden = 256, .logit_bias = true, .selection_bias = true});
  layer.add_shared(random_experts({.experts = 1}));
  layer.add_shared_gate(WD_BF16);
  const Runner runner(variant(), layer);
  const Call call(runner, random_tokens(layer, {}));
  Buffers all = layer.buffers;
  all.share(call.tokens.buffers);
  for (const auto& on_host : all.all) {
    const Relocate relocate = [&](const void* address) {
      if (address == on_host->data()) return in_place(address);
      return call.tensors.relocator()(runner.weights.relocator()(address));
    };
    const LayerView view(layer, relocate);
    const wd_batch batch = call.tokens.view(relocate);
    ASSERT_EQ(wd_block_forward(&call.context, &view.block, &batch), WD_INVALID_ARGUMENT);
    EXPECT_THAT(wd_last_error(), testing::HasSubstr("is host memory"));
  }
  const Region host_workspace(WD_DEVICE_CPU, call.workspace.size(), Fence::kExact);
  wd_context context = call.context;
  context.workspace = host_workspace.data();
  ASSERT_EQ(wd_block_forward(&context, &runner.view.block, &call.batch), WD_INVALID_ARGUMENT);
  EXPECT_THAT(wd_last_error(), testing::HasSubstr("context.workspace is host memory"));
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  check(runner, clone(call.tokens));
}

TEST_P(TwoGpus, CallsRunOnTheCurrentGpuAndRefuseTheOther) {
  cuda::check(cudaSetDevice(1), "choosing a GPU");
  const Runner runner(variant(), Layer(ExpertsSpec{}));
  const Call call(runner, random_tokens(runner.layer, {}));
  check(runner, clone(call.tokens));
  cuda::check(cudaSetDevice(0), "choosing a GPU");
  EXPECT_EQ(call.try_launch(), WD_INVALID_ARGUMENT);
  EXPECT_THAT(wd_last_error(), testing::HasSubstr("is on GPU 1, but GPU 0 is current"));
  EXPECT_EQ(Call(runner, clone(call.tokens)).try_launch(), WD_INVALID_ARGUMENT);
}

}  // namespace
}  // namespace wd::test
