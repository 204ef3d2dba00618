// The experts as grouped matrix multiplications, for any number of tokens:
//
//   sort  ->  neurons[pair] = activation(gate x, up x)  ->  outputs[pair] = down neurons  ->  y
//
// The two in the middle are one launch of this kernel. A block takes one tile of one group at a time, and owns its
// outputs. The weights are the tensor cores' M side, widened in registers, and the pairs their N side, so a small group
// wastes little. An expert is read from memory once, since its groups run side by side and meet in L2.
#include "cuda/experts/grouped/epilogue.cuh"
#include "cuda/experts/grouped/input_loader.cuh"
#include "cuda/experts/grouped/launch.h"
#include "cuda/experts/grouped/multiply.cuh"
#include "cuda/experts/grouped/weight_loader.cuh"
#include "cuda/runtime/tensor_map.h"
#include "format/formats.h"

namespace wd::cuda {
namespace {

constexpr int kProducerRegisters = 56;
constexpr int kBriefPairs = 48;  // such a tile has no time for the epilogue of a larger one

template <class Codec>
constexpr int kConsumerThreads = loop_of<Codec>().consumer_warps() * kWarpSize;

template <class Codec>
__device__ __forceinline__ void consume(const GroupedLaunch& launch) {
  constexpr int kBits = Codec::Element::kBits;
  constexpr int kMostPairs = loop_of<Codec>().most_pairs();
  const GroupedLayout& layout = launch.layout;
  RowPlaces places{};
  int placed = -1;
  BufferRing boxes = BufferRing::of_boxes(layout);
  BufferRing stages = BufferRing::of_inputs(layout);
  for (BufferRing tasks = BufferRing::of_tasks(layout);; tasks.pass_as_free()) {
    tasks.wait_until_full();
    const Task task(layout, tasks);
    const int pairs = task.pairs();
    if (pairs == 0) return;
    const int down = task.is_down();
    const GroupedWork& work = launch.work[down];
    const GroupedPhase& phase = work.phase;
    if (down != placed) places = RowPlaces::of<kBits>(phase), placed = down;
    const int first_row = (warp_index() - kGroupedProducerWarps) / 4 * (phase.gated() ? 32 : 64);  // of the warpgroup
    task.for_each_tile(phase, [&](int tile) __attribute__((always_inline)) {
      if (phase.first_row(tile, 0) + phase.row_lead + first_row >= phase.padded_rows)
        return pass_tile<Codec>(phase, boxes, stages, round_up(pairs, kGroupWidthStep));
      WarpWeights<Codec> rows(layout, phase, boxes, places);
      rows.start(task.group().expert, tile);
      const auto take_tile = [&]<int Beyond, int Most>() __attribute__((always_inline)) {
        float results[Most / 2];
        with_index<Beyond / kGroupWidthStep + 1, Most / kGroupWidthStep>(
            ceil_div<uint32_t>(pairs, kGroupWidthStep), [&](auto steps) __attribute__((always_inline)) {
              TileLoop<Codec, steps.value * kGroupWidthStep>(layout, rows, stages).run(results, phase.columns);
            });
        RowExtras extras[2];
        rows.finish(task.group().expert, extras);
        TileEpilogue<kBits, Most / 2, kIsNarrow<Codec>>{work, task.members(), results, extras, pairs, tile}.store();
      };
      if constexpr (kMostPairs > kBriefPairs) {
        if (pairs > kBriefPairs) return take_tile.template operator()<kBriefPairs, kMostPairs>();
      }
      take_tile.template operator()<0, kBriefPairs>();
    });
  }
}

template <class Codec>
__device__ __forceinline__ void run_block(const GroupedLaunch& launch) {
  constexpr int kConsumers = kConsumerThreads<Codec>;
  const int warp = warp_index();
  if (threadIdx.x == 0) BufferRing::of_tasks(launch.layout).init(kWarpSize, kConsumers);
  if (threadIdx.x == kWarpSize) BufferRing::of_boxes(launch.layout).init(2 * kWarpSize, kConsumers);
  if (threadIdx.x == 2 * kWarpSize) BufferRing::of_inputs(launch.layout).init(kInputThreads, kConsumers);
  if constexpr (has_tma(kCodeVersion)) {
    const GroupedWork& work = launch.work[lane_index() / 2 % 2];
    if (warp == 3 && lane_index() < 4 && work.phase.by_tma) prefetch_map(&work.maps[lane_index() % 2]);
  }
  fence_async_proxy_shared();
  __syncthreads();
  if (warp < 2) WeightLoader<Codec>(launch, warp).guess();
  if (launch.needs == Needs::kEverything) wait_for_earlier_kernels();
  if (loop_of<Codec>().has_room_for_sums() && launch.stripe_tasks != 0) release_next_kernel();
  if (warp >= kGroupedProducerWarps) {
    grow_registers<loop_of<Codec>().consumer_registers()>();
    consume<Codec>(launch);
    return;
  }
  shrink_registers<kProducerRegisters>();
  if (warp < 2) return WeightLoader<Codec>(launch, warp).run();
  if (launch.needs == Needs::kRoomForOutputs) wait_for_earlier_kernels();
  release_next_kernel();
  load_inputs<Codec>(launch);
  if (launch.needs == Needs::kNothing) outlast_earlier_kernels();
}

template <class Codec>
__global__ void __launch_bounds__(loop_of<Codec>().warps_sharing_registers() * kWarpSize, 1)
    grouped_experts(const __grid_constant__ GroupedLaunch launch) {
  // Only Hopper's code has the narrow build.
  if constexpr (loop_of<Codec>().narrow == kIsNarrow<Codec>) run_block<Codec>(launch);
}

int bits_of_weights(const GroupedStep& experts) { return format_info(experts.step.experts.format).bits; }

bool reads_x_in_place(const GroupedStep& experts) {
  return bits_of_weights(experts) == 16 && experts.step.x.stride <= UINT32_MAX / experts.step.tokens;
}

GroupedWork work_of(const GroupedStep& experts, const GroupedPhase& phase, const Rows& x) {
  const auto& [step, plan, scratch] = experts;
  const bool down = phase.rows == TileRows::kDown;
  const int x_columns =
      x.data == step.x.data ? step.experts.hidden : round_up(step.experts.hidden, kGroupedStepColumns);
  GroupedWork work{.maps = {},
                   .phase = phase,
                   .inputs = down ? scratch.neurons : x,
                   .input_columns = down ? plan.gate_up.padded_rows : x_columns,
                   .row_pairs = down ? FastDivisor::of(1) : plan.top_k,
                   .outputs = down ? scratch.pair_outputs : scratch.neurons,
                   .activation = step.experts.activation,
                   .weighs_inputs = !down && step.experts.weight_on_input};
  for (int half = 0; half < 2 && phase.by_tma; ++half)
    work.maps[half] =
        map_weights(phase.halves[half], step.experts.count, bits_of_weights(experts), phase.half_rows, true);
  return work;
}

// Gate/up, unless `x` is null, and then the slab of down, unless that is.
void launch_tasks(Launcher& launcher, const GroupedStep& experts, const Rows* x, const GroupedPhase* slab,
                  Needs needs) {
  const auto& [step, plan, scratch] = experts;
  GroupedLaunch launch{
      .work = {},
      .layout = plan.layout,
      .has_gate_up = x != nullptr,
      .has_down = slab != nullptr,
      .needs = needs,
      .guessed_boxes = x != nullptr && needs == Needs::kEverything ? plan.guessed_boxes : 0,
      .groups = scratch.groups,
      .record_bytes = group_record_bytes(plan.group_pairs),
      .counts = scratch.counts,
      .claimed_tasks =
          scratch.claimed_tasks + (slab != nullptr ? 1 + slab->first_row(slab->first_tile, 0) / kSlabStepColumns : 0),
      .stripe_counts = scratch.stripe_counts,
      .stripe_tasks = plan.stripe_tasks};
  launch.work[0].phase.group_tasks = plan.gate_up.group_tasks;
  if (x != nullptr) launch.work[0] = work_of(experts, plan.gate_up, *x);
  if (slab != nullptr) launch.work[1] = work_of(experts, *slab, {});
  const int group_tasks =
      (x != nullptr ? plan.gate_up.group_tasks.divisor : 0) + (slab != nullptr ? slab->group_tasks.divisor : 0);
  const Grid grid{dim3(std::min(launcher.gpu().multiprocessors, plan.most_groups * group_tasks)),
                  kGroupedProducerWarps + plan.loop.consumer_warps(), plan.layout.shared_bytes(), true};
  with_codec(step.experts.format, [&]<class Codec>(Codec) {
    // Not loop_of(), since every architecture must have the same kernels.
    if constexpr (GroupedLoop::of(Codec::Element::kBits, Codec::kSpan, Codec::kScaleDtype, 90).can_be_narrow()) {
      if (plan.loop.narrow) return launcher.launch(grouped_experts<Narrow<Codec>>, grid, launch);
    }
    return launcher.launch(grouped_experts<Codec>, grid, launch);
  });
}

// Returns x in the order that the weights want. `ordered` is null, or already in it.
Rows sort_pairs(Launcher& launcher, const GroupedStep& experts, const Rows* ordered = nullptr) {
  launch_sort(launcher, experts, ordered == nullptr && !reads_x_in_place(experts));
  if (ordered != nullptr) return *ordered;
  return reads_x_in_place(experts) ? experts.step.x : experts.scratch.ordered_x;
}

// Down and the sum take a slab of the outputs at a time. `shared` may be null; its short tasks fill each slab's end.
void launch_slabs(Launcher& launcher, const GroupedStep& routed, const Rows& x, const GroupedStep* shared) {
  const int columns = routed.plan.slab_columns;
  for (int first = 0; first < routed.step.experts.hidden; first += columns) {
    const GroupedPhase slab = routed.plan.down.slab(first, columns);
    if (first == 0) {
      launch_tasks(launcher, routed, &x, &slab, shared != nullptr ? Needs::kNothing : Needs::kEverything);
    } else {
      launch_tasks(launcher, routed, nullptr, &slab, Needs::kRoomForOutputs);
    }
    if (shared != nullptr) {
      const GroupedPhase shared_slab = shared->plan.down.slab(first, columns);
      launch_tasks(launcher, *shared, nullptr, &shared_slab, Needs::kNothing);
    }
    launch_combine(launcher, routed, shared, slab);
  }
}

}  // namespace

void launch(Launcher& launcher, ExpertsStep step, const GroupedPlan& plan, Workspace& workspace) {
  const GroupedStep routed{step, plan, GroupedScratch::of(step, workspace)};
  launch_slabs(launcher, routed, sort_pairs(launcher, routed), nullptr);
}

// The shared expert's few, long gate/up tasks start first. Its down tasks come last, so no stripe is whole any sooner.
void launch_side_by_side(Launcher& launcher, const ExpertsStep& routed_step, GroupedPlan routed_plan,
                         const ExpertsStep& shared_step, GroupedPlan shared_plan, Workspace& workspace) {
  routed_plan.stripe_tasks = shared_plan.stripe_tasks = 0;
  const GroupedStep shared{shared_step, shared_plan, GroupedScratch::of(shared_step, workspace)};
  const GroupedStep routed{routed_step, routed_plan, GroupedScratch::of(routed_step, workspace)};
  const Rows x = sort_pairs(launcher, routed);
  const Rows shared_x = sort_pairs(launcher, shared, bits_of_weights(shared) == bits_of_weights(routed) ? &x : nullptr);
  launch_tasks(launcher, shared, &shared_x, nullptr, Needs::kEverything);
  launch_slabs(launcher, routed, x, &shared);
}

}  // namespace wd::cuda
