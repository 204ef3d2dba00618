// Calls captured in CUDA graphs.
#include <gmock/gmock.h>

#include "support/cuda/streams.h"
#include "support/fixture.h"
#include "support/gpu.h"

namespace wd::test {
namespace {

WD_SUITE(Graphs, each_variant(variants_on(WD_DEVICE_CUDA)));

Layer block() { return whole_block({.format = WD_FORMAT_MXFP8, .experts = 16}, WD_FORMAT_BF16); }

struct CapturedCall {
  Stream stream = make_stream();
  Call call;
  Graph graph;

  // Makes the call on the workspace given, if any.
  CapturedCall(const Runner& runner, const TokensSpec& spec, const Region* workspace = nullptr)
      : call(runner, random_tokens(runner.layer, spec)), graph(stream, [&] {
          call.context.stream = stream.get();
          if (workspace != nullptr) call.context.workspace = workspace->data();
          call.launch();
        }) {}

  // With new inputs.
  const Tokens& replay(uint64_t seed) const {
    TokensSpec spec = call.tokens.spec;
    spec.seed = seed;
    call.reload(random_tokens(call.runner.layer, spec));
    graph.launch();
    call.finish();
    return call.tokens;
  }
};

TEST_P(Graphs, HoldOnlyKernelsAndFollowNewInputs) {
  for (const Layer& layer : {Layer(ExpertsSpec{}), block(), Layer(RouterSpec{.experts = 60})}) {
    const Runner runner(variant(), layer);
    for (const int count : {1, 66}) {
      const CapturedCall captured(runner, {.count = count});
      EXPECT_THAT(captured.graph.nodes(), testing::Each(cudaGraphNodeTypeKernel));
      for (const uint64_t seed : {2, 3}) expect_oracle(layer, captured.replay(seed));
    }
    check(runner, random_tokens(layer, {}));
  }
}

TEST_P(Graphs, SurviveLargerCallsAndNewAllocations) {
  const Runner runner(variant(), block());
  const CapturedCall captured(runner, {.count = 1});
  check(runner, random_tokens(runner.layer, {.count = 64}));
  std::vector<Region> canaries;
  for (const size_t bytes : {runner.workspace_bytes(1, 2), runner.workspace_bytes(64, 2), size_t{4096}}) {
    canaries.emplace_back(WD_DEVICE_CUDA, bytes, Fence::kBands);
  }
  expect_oracle(runner.layer, captured.replay(2));
  for (const Region& canary : canaries) EXPECT_TRUE(canary.contents() == Bytes(canary.size(), kPoison));
}

TEST_P(Graphs, OfDifferentSizesShareOneWorkspace) {
  const Runner runner(variant(), block());
  const Region workspace(WD_DEVICE_CUDA, runner.workspace_bytes(8, 2), Fence::kBands);
  const CapturedCall eight(runner, {.count = 8}, &workspace);
  const CapturedCall one(runner, {.count = 1}, &workspace);
  const CapturedCall five(runner, {.count = 5}, &workspace);
  uint64_t seed = 1;
  for (const CapturedCall* captured : {&eight, &one, &five, &eight}) {
    const Tokens& replayed = captured->replay(++seed);
    const Tokens eager = clone(replayed);
    runner.run(eager);
    expect_pass(compare_bits(replayed, eager), captured->call.description());
  }
}

// The shared expert has a branch of the graph to itself. Either branch may end long after the other, and a kernel that
// lets the call start early is still writing its inputs.
TEST_P(Graphs, ASharedExpertBesideTheRouterGivesTheBitsOfAStream) {
  const Stream stream = make_stream();
  for (const auto& [experts, neurons, shared_neurons] : {std::tuple{1024, 32, 32}, {2, 4096, 32}, {2, 32, 4096}}) {
    for (const bool gated : {false, true}) {
      Layer layer(ExpertsSpec{.experts = experts, .hidden = 64, .intermediate = neurons});
      layer.add_router({.experts = experts, .hidden = 64});
      layer.add_shared(random_experts({.experts = 1, .hidden = 64, .intermediate = shared_neurons, .seed = 2}));
      if (gated) layer.add_shared_gate(WD_BF16);
      const Runner runner(variant(), layer);
      const Tokens want = random_tokens(layer, {.count = gated ? 1 : 5, .y_dtype = WD_F32});
      Call call(runner, clone(want));
      call.context.stream = stream.get();
      check(runner, want);

      const Mirror source(WD_DEVICE_CUDA, call.tokens.buffers, Fence::kExact);
      const Graph graph(stream, [&] {
        launch_late_copy(stream, call.tensors.regions(), source.regions());
        call.launch();
      });
      for (int run = 0; run < 3; ++run) {
        for (const Region& target : call.tensors.regions()) target.poison();
        call.workspace.poison();
        graph.launch();
        call.finish();
        expect_pass(compare_bits(call.tokens, want), call.description());
      }
    }
  }
}

TEST_P(Graphs, EmptyBatchCapturesNothing) {
  const Runner runner(variant(), block());
  const CapturedCall captured(runner, {.count = 0});
  EXPECT_THAT(captured.graph.nodes(), testing::IsEmpty());
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

TEST_P(Graphs, FinishBesideABusyStream) {
  const Runner runner(variant(), block());
  const CapturedCall captured(runner, {.count = 9});
  const Tokens eager = random_tokens(runner.layer, {.count = 9});
  check(runner, eager);
  const Stream other = make_stream();
  for (int run = 0; run < 20; ++run) {
    launch_hog(other, 500);
    expect_pass(compare_bits(captured.replay(1), eager), text("run ", run));
  }
  wait_for_gpu(other.get(), "the hog");
}

std::string hash_on_gpu(bool captured) {
  std::string hashes;
  for (const Variant& variant : variants_on(WD_DEVICE_CUDA)) {
    const Runner runner(variant, block());
    const TokensSpec spec{.count = 8, .top_k = 8, .y_dtype = WD_F32};
    const Tokens tokens = captured ? Tokens(CapturedCall(runner, spec).replay(1)) : random_tokens(runner.layer, spec);
    if (!captured) runner.run(tokens);
    hashes += text(variant.name, " ", hash_of(tokens.buffers), ";");
  }
  return hashes;
}

// One new process serves every variant, since starting CUDA is slow.
std::vector<Case> once_with_a_gpu() {
  if (wd_cuda_device_count() == 0) return {};
  return {{.variant = variants_on(WD_DEVICE_CUDA).front(), .format = WD_FORMAT_BF16, .name = "gpu_all"}};
}
WD_SUITE(NewProcess, once_with_a_gpu());

TEST_P(NewProcess, FirstCallMayBeCapturedAndGivesTheSameBits) {
  expect_same_in_new_process([] { return hash_on_gpu(false); }, [] { return hash_on_gpu(true); });
}

}  // namespace
}  // namespace wd::test
