// The experts as grouped matrix multiplications, for any number of tokens:
//
//   sort  ->  neurons[pair] = activation(gate x, up x)  ->  outputs[pair] = weight * down neurons  ->  y
//
// The two in the middle are this kernel. A block takes one tile of one group at a time, and owns its outputs. The
// weights are the tensor cores' M side, widened in registers, and the pairs their N side, so a small group wastes
// little. An expert is read from memory once, since its groups run side by side and meet in L2.
#include <climits>

#include "cuda/experts/grouped/epilogue.cuh"
#include "cuda/experts/grouped/launch.h"
#include "cuda/experts/grouped/multiply.cuh"
#include "cuda/experts/grouped/producer.cuh"
#include "format/formats.h"

namespace wd::cuda {
namespace {

// Every thread starts with 168.
constexpr int kConsumerRegisters = 208;
constexpr int kProducerRegisters = 88;

#ifdef __CUDA_ARCH__
constexpr int kCodeVersion = __CUDA_ARCH__ / 10;
#else
constexpr int kCodeVersion = 90;
#endif

template <class Codec, int MostPairs>
__device__ __forceinline__ void consume(const GroupedLaunch& launch) {
  BufferRing stages = stage_ring(launch);
  for (BufferRing tasks = task_ring(launch);; tasks.advance()) {
    tasks.wait_until_full();
    const Task task(launch, tasks);
    // The shuffles tell the compiler that the branches around wgmma are uniform.
    const int pairs = __shfl_sync(kAllLanes, task.group().size, 0);
    if (pairs == 0) return;
    const int first = __shfl_sync(kAllLanes, task.first_tile(), 0);
#pragma unroll 1
    for (int tile = first; tile < min(first + launch.phase.task_tiles, launch.phase.tiles); ++tile) {
      float sums[MostPairs / 2];
      RowExtras extras[2];
      with_index<0, group_width_index(MostPairs)>(group_width_index(pairs), [&](auto index) {
        multiply_tile<Codec, group_width(decltype(index)::value)>(sums, extras, launch, stages, task.group().expert,
                                                                  tile);
      });
      TileEpilogue{launch, task, extras, pairs, tile}.template store<Codec::Element::kBits>(sums);
    }
    tasks.mark_free();
  }
}

template <class Codec>
__global__ void __launch_bounds__(kProducerThreads + kConsumerThreads, 1)
    grouped_experts(const __grid_constant__ GroupedLaunch launch) {
  constexpr int kMostPairs = GroupedFormat::of<Codec>().most_pairs(kCodeVersion);
  if (threadIdx.x == 0) task_ring(launch).init(kWarpSize);
  if (threadIdx.x == kWarpSize) stage_ring(launch).init(kProducerThreads);
  __syncthreads();
  // Down's groups and weights are final before gate/up ends, so only its inputs wait for that.
  if (launch.phase.rows != TileRows::kDown) wait_for_earlier_kernels();
  if (warp_index() < kGroupedProducerWarps) {
    shrink_registers<kProducerRegisters>();
    Producer<Codec, kMostPairs>(launch).run();
  } else {
    grow_registers<kConsumerRegisters>();
    consume<Codec, kMostPairs>(launch);
  }
}

}  // namespace

void launch(Launcher& launcher, ExpertsStep step, const GroupedPlan& plan, Workspace& workspace) {
  const Experts& experts = step.experts;
  const GroupedScratch scratch = GroupedScratch::of(step, workspace);
  const bool orders_x = format_info(experts.format).bits != 16 || step.x.stride > INT_MAX;
  launch_sort(launcher, step, plan, scratch, orders_x);

  const GroupedLaunch gate_up{
      .phase = plan.gate_up,
      .groups = scratch.groups,
      .claimed_tasks = scratch.claimed_tasks,
      .record_bytes = group_record_bytes(plan.group_pairs),
      .most_groups = plan.most_groups,
      .stages = plan.stages,
      .stage_bytes = plan.stage_bytes,
      .inputs = orders_x ? scratch.ordered_x : step.x,
      .input_columns = orders_x ? round_up(experts.hidden, kGroupedStepColumns) : experts.hidden,
      .row_pairs = plan.top_k,
      .outputs = scratch.neurons,
      .activation = experts.activation,
      .weighs = experts.weight_on_input};
  GroupedLaunch down = gate_up;
  down.phase = plan.down;
  down.claimed_tasks += 1;
  down.inputs = scratch.neurons;
  down.input_columns = plan.gate_up.neuron_places;
  down.row_pairs = FastDivisor::of(1);
  down.outputs = scratch.pair_outputs;
  down.weighs = !experts.weight_on_input;
  with_codec(experts.format, [&]<class Codec>(Codec) {
    for (const GroupedLaunch& each : {gate_up, down}) {
      const Grid grid{dim3(each.phase.blocks), kGroupedProducerWarps + kGroupedConsumerWarps, plan.shared_bytes(),
                      true};
      launcher.launch(grouped_experts<Codec>, grid, each);
    }
  });
  launch_combine(launcher, step, scratch.pair_outputs);
}

}  // namespace wd::cuda
