// From logits to ids and routing weights. A block owns a token.
#include "cuda/ptx/loads.cuh"
#include "cuda/router/choice.cuh"
#include "cuda/router/launch.h"
#include "cuda/router/split.h"

namespace wd::cuda {
namespace {

// With this a block takes over half of the shared memory, so no two share a multiprocessor. They start while the matmul
// runs, and would otherwise all go to the few that it leaves idle.
constexpr int kUnusedSharedBytes = 33 * 1024;

// Logits that lie in memory as they are.
struct WholeLogits {
  static constexpr bool kPartial = false;

  [[nodiscard]] __device__ __forceinline__ const uint8_t* find(const Choice& choice, unsigned expert) const {
    return choice.logits.at(blockIdx.x, expert);
  }
  [[nodiscard]] __device__ __forceinline__ float load(const Choice& choice, const uint8_t* address) const {
    return load_real(address, choice.logits.dtype);
  }
};

// What router_matmul leaves. The grid's second row, if it has one, is for the shared expert's gate.
struct PartialSums {
  static constexpr bool kPartial = true;

  Rows sums;
  RouterSplit split;
  Rows gate;

  [[nodiscard]] __device__ __forceinline__ const float* find(const Choice&, unsigned expert) const {
    return sums.row<float>(blockIdx.x) + split.sum_index(blockIdx.y == 0 ? expert : split.gate_row(), 0);
  }
  [[nodiscard]] __device__ __forceinline__ float load(const Choice&, const float* first) const {
    float parts[RouterSplit::kMostSlices];
#pragma unroll
    for (int i = 0; i < RouterSplit::kMostSlices; ++i) {
      parts[i] = i == 0 || i < split.slices ? first[i * RouterSplit::kRunExperts] : 0;
    }
    const auto four = [&](int i) { return (parts[i] + parts[i + 1]) + (parts[i + 2] + parts[i + 3]); };
    static_assert(RouterSplit::kMostSlices == 16);
    return (four(0) + four(4)) + (four(8) + four(12));
  }
};

template <bool Plain, class Source>
__global__ void __launch_bounds__(WD_MAX_EXPERTS, 1)
    select_experts(const __grid_constant__ Choice choice, const __grid_constant__ Source source) {
  __shared__ ChoiceBoard board;
  const Router& router = choice.router;
  const unsigned expert = min(threadIdx.x, router.experts - 1U);
  const float* logit_biases = Source::kPartial ? router.logit_bias : nullptr;
  const float* selection_biases = Plain ? nullptr : router.selection_bias;
  // L2 is coherent, so this is right even if an earlier kernel is still writing the biases.
  if (logit_biases != nullptr) prefetch_line_to_l2(logit_biases + expert);
  if (selection_biases != nullptr) prefetch_line_to_l2(selection_biases + expert);
  const auto* address = ready(source.find(choice, expert));
  const Chooser<Plain> chooser(choice, board, blockIdx.x);
  wait_for_earlier_kernels();
  release_next_kernel();

  const float logit_bias = logit_biases == nullptr ? 0 : logit_biases[expert];
  const float selection_bias = selection_biases == nullptr ? 0 : selection_biases[expert];
  float logit = source.load(choice, address);
  if constexpr (Source::kPartial) {
    if (blockIdx.y != 0) {
      if (threadIdx.x == 0) *source.gate.template row<float>(blockIdx.x) = sigmoid(logit);
      return;
    }
    logit = rounded(logit + logit_bias, router.logit_dtype);
  }
  chooser.choose(logit, selection_bias);
}

template <class Source>
void launch_from(Launcher& launcher, const SelectStep& step, const Source& source, bool with_gate) {
  const Choice choice = Choice::of(step);
  const Grid grid{.blocks = dim3(step.tokens, with_gate ? 2 : 1),
                  .warps = ceil_div(step.router.experts, kWarpSize),
                  .shared_bytes = step.tokens <= launcher.gpu().multiprocessors ? kUnusedSharedBytes : 0,
                  .shared_percent = kRouterSharedPercent};
  launcher.launch(choice.plain() ? select_experts<true, Source> : select_experts<false, Source>, grid, choice, source);
}

}  // namespace

void launch_select(Launcher& launcher, const SelectStep& step) { launch_from(launcher, step, WholeLogits{}, false); }

void launch_select(Launcher& launcher, const RouteStep& step, const Rows& partial_sums) {
  const PartialSums sums{partial_sums, RouterSplit::of(step.logits.outputs, step.logits.hidden),
                         step.gate ? step.gate->out : Rows{}};
  launch_from(launcher, step.choice, sums, step.gate.has_value());
}

}  // namespace wd::cuda
