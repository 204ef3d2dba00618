// From logits to ids and routing weights. A block owns a token.
#include "cuda/router.h"
#include "cuda/router_choice.cuh"
#include "moe/router_split.h"

namespace wd::cuda {
namespace {

__device__ __forceinline__ void prefetch_line_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Logits that lie in memory as they are.
struct WholeLogits {
  [[nodiscard]] __device__ __forceinline__ bool finish_gate() const { return false; }
  __device__ __forceinline__ void prepare(const Choice&, unsigned) const {}
  [[nodiscard]] __device__ __forceinline__ float logit(const Choice& choice, unsigned expert) const {
    return choice.logits.load(blockIdx.x, expert);
  }
};

// What router_matmul leaves.
struct PartialSums {
  Rows sums;
  RouterSplit split;
  Rows gate;

  [[nodiscard]] __device__ __forceinline__ float total(unsigned expert) const {
    const float* first = sums.row<float>(blockIdx.x) + split.sum_index(expert, 0);
    float parts[RouterSplit::kMostSlices];
#pragma unroll
    for (int i = 0; i < RouterSplit::kMostSlices; ++i) {
      parts[i] = i == 0 || i < split.slices ? first[i * RouterSplit::kRunExperts] : 0;
    }
    const auto four = [&](int i) { return (parts[i] + parts[i + 1]) + (parts[i + 2] + parts[i + 3]); };
    static_assert(RouterSplit::kMostSlices == 16);
    return (four(0) + four(4)) + (four(8) + four(12));
  }

  // The grid's second row, if it has one, is for the shared expert's gate.
  [[nodiscard]] __device__ __forceinline__ bool finish_gate() const {
    if (blockIdx.y == 0) return false;
    if (threadIdx.x == 0) *gate.row<float>(blockIdx.x) = sigmoid(total(split.runs * RouterSplit::kRunExperts));
    return true;
  }
  __device__ __forceinline__ void prepare(const Choice& choice, unsigned expert) const {
    if (choice.router.logit_bias != nullptr) prefetch_line_to_l2(choice.router.logit_bias + expert);
  }
  [[nodiscard]] __device__ __forceinline__ float logit(const Choice& choice, unsigned expert) const {
    const Router& router = choice.router;
    const float bias = router.logit_bias == nullptr ? 0 : router.logit_bias[expert];
    return rounded(total(expert) + bias, router.logit_dtype);
  }
};

template <bool Plain, class Source>
__global__ void __launch_bounds__(WD_MAX_EXPERTS, 1)
    select_experts(const __grid_constant__ Choice choice, const __grid_constant__ Source source) {
  __shared__ ChoiceBoard board;
  const unsigned expert = min(threadIdx.x, choice.router.experts - 1U);
  const float* biases = Plain ? nullptr : choice.router.selection_bias;
  // L2 is coherent, so these are right even if an earlier kernel is still writing the biases.
  if (biases != nullptr) prefetch_line_to_l2(biases + expert);
  source.prepare(choice, expert);
  const Chooser<Plain> chooser(choice, board, threadIdx.x, blockDim.x);
  wait_for_earlier_kernels();
  release_next_kernel();
  if (source.finish_gate()) return;
  const float bias = biases == nullptr ? 0 : biases[expert];
  chooser.choose(blockIdx.x, source.logit(choice, expert), bias);
}

template <class Source>
void launch_from(Launcher& launcher, const SelectStep& step, const Source& source, bool with_gate) {
  const Choice choice = Choice::of(step);
  launcher.launch(choice.plain() ? select_experts<true, Source> : select_experts<false, Source>,
                  {dim3(step.tokens, with_gate ? 2 : 1), ceil_div(step.router.experts, kWarpSize)}, choice, source);
}

}  // namespace

void launch_select(Launcher& launcher, const SelectStep& step) { launch_from(launcher, step, WholeLogits{}, false); }

void launch_select(Launcher& launcher, const RouteStep& step) {
  const PartialSums sums{step.partial_sums, RouterSplit::of(step.logits.outputs, step.logits.hidden),
                         step.gate ? step.gate->out : Rows{}};
  launch_from(launcher, step.choice, sums, step.gate.has_value());
}

}  // namespace wd::cuda
