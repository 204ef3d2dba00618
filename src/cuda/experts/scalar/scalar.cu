// Warp decode as Cursor published it: one warp for each output value, and nothing shared between warps.
//
//   gate/up: a warp owns one (token, slot, neuron), takes both dot products in one pass over x, and activates.
//   down:    a warp owns one (token, output), and folds each slot's routing weight into one FP32 accumulator.
//
// An expert is read once for each pair that chose it, and weights are widened on the CUDA cores.
#include "cuda/experts/launch.h"
#include "cuda/ptx/portable.cuh"
#include "format/formats.h"
#include "format/widen.h"
#include "ops/moe/block.h"

namespace wd::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kOctet = 8;

template <int Words>
__device__ __forceinline__ void load_words(uint32_t (&words)[Words], const uint8_t* address, bool wide) {
  struct alignas(4 * Words) Vector {
    uint32_t word[Words];
  };
  if (wide) {
    const Vector vector = *reinterpret_cast<const Vector*>(address);
    for (int i = 0; i < Words; ++i) words[i] = vector.word[i];
  } else {
    for (int i = 0; i < Words; ++i) words[i] = reinterpret_cast<const uint32_t*>(address)[i];
  }
}

template <class Codec>
__device__ __forceinline__ Bf16Pairs load_inputs(const uint16_t* address) {
  const uint4 vector = load_vector(address);
  return in_widened_order<typename Codec::Element>({{vector.x, vector.y, vector.z, vector.w}});
}

template <class Codec>
__device__ __forceinline__ float octet_dot(const Matrix& matrix, int expert, int row, int column, const Bf16Pairs& x,
                                           bool wide) {
  using Element = typename Codec::Element;
  uint32_t words[Widen<Element>::kWords];
  if constexpr (Codec::kExceptions) {
    Element::load(words, matrix.weights.at(expert, row), column);
  } else {
    load_words(words, matrix.weights.at(expert, row) + column * Element::kBits / 8, wide);
  }
  uint32_t operand = Widen<Element>::kOperand;
  if constexpr (Codec::kZeroPoints) {
    operand =
        doubled_half(Widen<Element>::operands_with_zero_points(zero_point_at<Codec>(matrix, expert, row, column)), 0);
  }
  Bf16Pairs weights = Widen<Element>::octet(words, operand);
  NanWatch<Element> watch;
  watch.look_at(words);
  watch.spoil(weights);
  float dot = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    dot = fmaf(low_half(weights.pair[i]), low_half(x.pair[i]), dot);
    dot = fmaf(high_half(weights.pair[i]), high_half(x.pair[i]), dot);
  }
  return dot * scale_at<Codec>(matrix, expert, row, column);
}

// Neighbouring blocks take the same rows for different pairs, so an expert that is chosen twice is reread from L2.
template <class Codec>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    moe_gate_up_3d_batched(const __grid_constant__ ExpertsStep step, bool wide) {
  wait_for_earlier_kernels();
  release_next_kernel();
  const Experts& experts = step.experts;
  const int pair = blockIdx.x % step.pairs();
  const int neuron = blockIdx.x / step.pairs() * kWarps + warp_index();
  const int token = pair / step.top_k;
  const int slot = pair % step.top_k;
  const int expert = step.expert_of(token, slot);
  if (expert < 0) return;

  const Matrix& gate_matrix = experts.activation.gated() ? experts.gate : experts.up;
  float gate = 0;
  float up = 0;
#pragma unroll 4
  for (int column = lane_index() * kOctet; column < experts.hidden; column += kWarpSize * kOctet) {
    const Bf16Pairs x = load_inputs<Codec>(step.x.row<uint16_t>(token) + column);
    gate += octet_dot<Codec>(gate_matrix, expert, neuron, column, x, wide);
    up += octet_dot<Codec>(experts.up, expert, neuron, column, x, wide);
  }
  gate = warp_sum(gate);
  up = warp_sum(up);
  if (lane_index() != 0) return;
  const uint16_t* x = step.x.row<uint16_t>(token);
  step.store_neuron(token, slot, expert, neuron, with_exceptions<Codec>(gate_matrix, expert, neuron, x, gate),
                    with_exceptions<Codec>(experts.up, expert, neuron, x, up));
}

template <class Codec>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    moe_down_3d_batched(const __grid_constant__ ExpertsStep step, bool wide) {
  wait_for_earlier_kernels();
  release_next_kernel();
  const Matrix& down = step.experts.down;
  const int token = blockIdx.x % step.tokens;
  const int output = blockIdx.x / step.tokens * kWarps + warp_index();

  // Lane j fetches slot j, so that the loop below waits only for weights.
  const int lane_expert = lane_index() < step.top_k ? step.expert_of(token, lane_index()) : -1;
  const float lane_weight = lane_expert < 0 ? 0 : step.output_weight(token, lane_index());
  const float lane_factor = lane_expert < 0 ? 0 : lane_weight * down.global_scale(lane_expert);
  float sum = lane_expert < 0 ? 0 : lane_weight * down.bias_at(lane_expert, output);
  if (Codec::kExceptions && lane_expert >= 0) {
    const uint16_t* neurons = step.neurons.row<uint16_t>(token * step.top_k + lane_index());
    sum += lane_factor * with_exceptions<Codec>(down, lane_expert, output, neurons, 0);
  }
  for (int slot = 0; slot < step.top_k; ++slot) {
    const int expert = __shfl_sync(kAllLanes, lane_expert, slot);
    const float factor = __shfl_sync(kAllLanes, lane_factor, slot);
    if (expert < 0) continue;
    const uint16_t* neurons = step.neurons.row<uint16_t>(token * step.top_k + slot);
#pragma unroll 4
    for (int column = lane_index() * kOctet; column < down.columns; column += kWarpSize * kOctet) {
      sum += factor * octet_dot<Codec>(down, expert, output, column, load_inputs<Codec>(neurons + column), wide);
    }
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) step.store_output(token, output, sum);
}

}  // namespace

void launch(Launcher& launcher, ExpertsStep step, const ScalarPlan& plan, Workspace& workspace) {
  step.neurons = take_neurons(step, workspace);
  const Experts& experts = step.experts;
  with_codec(experts.format, [&]<class Codec>(Codec) {
    launcher.launch(moe_gate_up_3d_batched<Codec>, {dim3(experts.intermediate / kWarps * step.pairs()), kWarps}, step,
                    plan.wide_gate_up);
    launcher.launch(moe_down_3d_batched<Codec>, {dim3(experts.hidden / kWarps * step.tokens), kWarps}, step,
                    plan.wide_down);
  });
}

}  // namespace wd::cuda
