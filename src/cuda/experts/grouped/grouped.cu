// The experts as grouped matrix multiplications, for any number of tokens:
//
//   sort  ->  neurons[pair] = activation(gate x, up x)  ->  outputs[pair] = down neurons  ->  y
//
// The two in the middle are this kernel. A block takes one tile of one group at a time, and owns its outputs. The
// weights are the tensor cores' M side, widened in registers, and the pairs their N side, so a small group wastes
// little. An expert is read from memory once, since its groups run side by side and meet in L2.
#include "cuda/experts/grouped/epilogue.cuh"
#include "cuda/experts/grouped/input_loader.cuh"
#include "cuda/experts/grouped/launch.h"
#include "cuda/experts/grouped/multiply.cuh"
#include "cuda/experts/grouped/weight_loader.cuh"
#include "cuda/runtime/tensor_map.h"
#include "format/formats.h"

namespace wd::cuda {
namespace {

// Every thread starts with 128.
constexpr int kConsumerRegisters = 152;
constexpr int kProducerRegisters = 56;

template <class Codec>
__device__ __forceinline__ void consume(const GroupedLaunch& launch) {
  constexpr int kMostPairs = loop_of<Codec>().most_pairs();
  const GroupedPhase& phase = launch.phase;
  BufferRing boxes = BufferRing::of_boxes(phase);
  BufferRing stages = BufferRing::of_inputs(phase);
  for (BufferRing tasks = BufferRing::of_tasks(phase);; tasks.pass_as_free()) {
    tasks.wait_until_full();
    const Task task(phase, tasks);
    const int pairs = task.pairs();
    if (pairs == 0) return;
    task.for_each_tile(phase, [&](int tile) __attribute__((always_inline)) {
      float results[kMostPairs / 2];
      float late_biases[2];
      with_index<1, kMostPairs / kGroupWidthStep>(
          ceil_div<uint32_t>(pairs, kGroupWidthStep), [&](auto steps) __attribute__((always_inline)) {
            multiply_tile<Codec, steps.value * kGroupWidthStep>(results, late_biases, launch, boxes, stages,
                                                                task.group().expert, tile);
          });
      TileEpilogue<Codec::Element::kBits, kMostPairs / 2>{launch, task.members(), results, late_biases, pairs, tile}
          .store();
    });
  }
}

template <class Codec>
__global__ void __launch_bounds__(kProducerThreads + kConsumerThreads, 1)
    grouped_experts(const __grid_constant__ GroupedLaunch launch) {
  const int warp = warp_index();
  if (threadIdx.x == 0) BufferRing::of_tasks(launch.phase).init(kWarpSize);
  if (threadIdx.x == kWarpSize) BufferRing::of_boxes(launch.phase).init(2 * kWarpSize);
  if (threadIdx.x == 2 * kWarpSize) BufferRing::of_inputs(launch.phase).init(kInputThreads);
  if constexpr (has_tma(kCodeVersion)) {
    if (warp == 3 && lane_index() < 2 && launch.phase.by_tma) prefetch_map(&launch.maps[lane_index()]);
  }
  fence_async_proxy_shared();
  __syncthreads();
  if (launch.needs == Needs::kEverything) wait_for_earlier_kernels();
  if (warp >= kGroupedProducerWarps) {
    grow_registers<kConsumerRegisters>();
    consume<Codec>(launch);
    return;
  }
  shrink_registers<kProducerRegisters>();
  if (warp < 2) return WeightLoader<Codec>(launch, warp).run();
  if (launch.needs == Needs::kInputs) wait_for_earlier_kernels();
  release_next_kernel();
  load_inputs<Codec>(launch);
  if (launch.needs == Needs::kNothing) outlast_earlier_kernels();
}

int bits_of_weights(const GroupedStep& experts) { return format_info(experts.step.experts.format).bits; }

bool reads_x_in_place(const GroupedStep& experts) {
  return bits_of_weights(experts) == 16 && experts.step.x.stride <= UINT32_MAX / experts.step.tokens;
}

void launch_phase(Launcher& launcher, const GroupedStep& experts, const GroupedPhase& phase, const Rows& x,
                  Needs needs) {
  const auto& [step, plan, scratch] = experts;
  const bool down = phase.rows == TileRows::kDown;
  const int x_columns =
      x.data == step.x.data ? step.experts.hidden : round_up(step.experts.hidden, kGroupedStepColumns);
  GroupedLaunch launch{.maps = {},
                       .phase = phase,
                       .needs = needs,
                       .groups = scratch.groups,
                       .claimed_tasks = scratch.claimed_tasks + (down ? 1 : 0),
                       .record_bytes = group_record_bytes(plan.group_pairs),
                       .most_groups = plan.most_groups,
                       .inputs = down ? scratch.neurons : x,
                       .input_columns = down ? plan.gate_up.padded_rows : x_columns,
                       .row_pairs = down ? FastDivisor::of(1) : plan.top_k,
                       .outputs = down ? scratch.pair_outputs : scratch.neurons,
                       .activation = step.experts.activation,
                       .weighs_inputs = !down && step.experts.weight_on_input};
  for (int half = 0; half < 2 && phase.by_tma; ++half)
    launch.maps[half] =
        map_weights(phase.halves[half], step.experts.count, bits_of_weights(experts), kGroupedHalfRows, true);
  const Grid grid{dim3(phase.blocks), kGroupedProducerWarps + kGroupedConsumerWarps, phase.shared_bytes(), true};
  with_codec(step.experts.format, [&]<class Codec>(Codec) { launcher.launch(grouped_experts<Codec>, grid, launch); });
}

// Returns x in the order that the weights want. `ordered` is null, or already in it.
Rows sort_pairs(Launcher& launcher, const GroupedStep& experts, const Rows* ordered = nullptr) {
  launch_sort(launcher, experts, ordered == nullptr && !reads_x_in_place(experts));
  if (ordered != nullptr) return *ordered;
  return reads_x_in_place(experts) ? experts.step.x : experts.scratch.ordered_x;
}

}  // namespace

void launch(Launcher& launcher, ExpertsStep step, const GroupedPlan& plan, Workspace& workspace) {
  const GroupedStep routed{step, plan, GroupedScratch::of(step, workspace)};
  const Rows x = sort_pairs(launcher, routed);
  launch_phase(launcher, routed, plan.gate_up, x, Needs::kEverything);
  launch_phase(launcher, routed, plan.down, x, Needs::kInputs);
  launch_combine(launcher, routed, nullptr);
}

// The shared expert's few, long gate/up tasks start first, and its short down tasks fill the end.
void launch_side_by_side(Launcher& launcher, const ExpertsStep& routed_step, const GroupedPlan& routed_plan,
                         const ExpertsStep& shared_step, const GroupedPlan& shared_plan, Workspace& workspace) {
  const GroupedStep shared{shared_step, shared_plan, GroupedScratch::of(shared_step, workspace)};
  const GroupedStep routed{routed_step, routed_plan, GroupedScratch::of(routed_step, workspace)};
  const Rows x = sort_pairs(launcher, routed);
  const Rows shared_x = sort_pairs(launcher, shared, bits_of_weights(shared) == bits_of_weights(routed) ? &x : nullptr);
  launch_phase(launcher, shared, shared_plan.gate_up, shared_x, Needs::kEverything);
  launch_phase(launcher, routed, routed_plan.gate_up, x, Needs::kNothing);
  launch_phase(launcher, routed, routed_plan.down, x, Needs::kInputs);
  launch_phase(launcher, shared, shared_plan.down, shared_x, Needs::kNothing);
  launch_combine(launcher, routed, &shared);
}

}  // namespace wd::cuda
