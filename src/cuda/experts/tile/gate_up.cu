// neurons[pair, n] = activation(gate[e, n] . x[token], up[e, n] . x[token])
//
// An item is one tile of one group. Items are ordered by bundle of tiles, then by group, and cut into equal runs for
// the blocks, so each block has its share of popular experts. A warp owns an item from its first stage to its
// activation, and meets no other warp. Only a block's last few items are spread over its warps by stages. Either way,
// the stages' sums are added in order.
//
// A group's gate and up weights are read once.
#include "cuda/experts/tile/launch.h"
#include "cuda/experts/tile/pipeline.cuh"
#include "format/formats.h"

namespace wd::cuda {
namespace {

// A block's run of items. It lives in shared memory, because it is seldom read and registers are short.
struct BlockShare {
  int first_bundle;
  int first_place;  // among that bundle's items
  int items;
  int whole_items;

  __device__ BlockShare(const GateUpPlan& plan, int groups) {
    const int each = plan.blocks.divide(groups * plan.tiles);
    const int left_over = plan.blocks.remainder(groups * plan.tiles);
    const int first = blockIdx.x * each + min(int(blockIdx.x), left_over);
    first_bundle = (first >> plan.bundle_log2) / uint32_t(max(groups, 1));
    first_place = first - (first_bundle * groups << plan.bundle_log2);
    items = each + (blockIdx.x < left_over);
    whole_items = max(0, items - plan.spread_items);
  }
};
static_assert(sizeof(BlockShare) <= SmemLayout::kGroups - SmemLayout::kBlockShare);

class GateUpSchedule {
 public:
  static constexpr bool kOneMatrix = false;
  const int warp = warp_index();

  __device__ GateUpSchedule(const ExpertsStep& step, const GateUpPlan& plan, const ExpertTable& table,
                            const BlockShare& share, uint8_t* shared)
      : step_(step),
        plan_(plan),
        table_(table),
        share_(share),
        slots_(reinterpret_cast<Slot*>(shared + plan.stream.shared.slots)) {}

  __device__ const Matrix& low() const { return step_.experts.gate; }
  __device__ const Matrix& high() const { return step_.experts.up; }

  __device__ Run run_at(int position) const {
    const int spread = position - share_.whole_items;
    const int item = spread < 0 ? position : share_.whole_items + plan_.stages.divide(spread);
    if (item >= share_.items) return {};
    const int stage = spread < 0 ? 0 : plan_.stages.remainder(spread);
    return run_of(item, spread < 0 ? warp : plan_.stream.warps + spread, stage,
                  spread < 0 ? plan_.stream.stages : stage + 1);
  }

  __device__ Tile tile_of(const Run& run) const { return gate_up_tile(step_.experts, run.group.expert(), run.row()); }
  __device__ const uint16_t* inputs(int pair) const {
    return step_.x.row<uint16_t>(uint32_t(plan_.stream.top_k.divide(pair)));
  }
  __device__ Slot& slot(const Run& run, int index) const { return slots_[run.slots() + index]; }

  __device__ void starting(const Run& run) const {
    if (!run.exists()) {
      prefetch_down();
    } else if (!plan_.stream.plain && run.column <= 0) {
      prefetch_extras(low(), run.group.expert(), run.row());
      prefetch_extras(high(), run.group.expert(), run.row());
    }
  }

  __device__ bool is_whole_item(const Run& run) const { return run.slots() == warp << plan_.stream.group_log2; }

  // Adds up `parts` sets of slots, and stores the item's neurons.
  __device__ __forceinline__ void activate(const Run& run, int parts) const {
#pragma unroll 1
    for (int index = lane_index() / 8; index < run.group.size(); index += kWarpSize / 8) {
      store_neurons(step_, plan_.stream, tile_of(run), table_.member(run.group, index), &slot(run, index), parts,
                    1 << plan_.stream.group_log2);
    }
    __syncwarp();
  }

  // There are no more spread items than warps.
  __device__ __forceinline__ void activate_spread_items() const {
    const int stages = plan_.stream.stages;
    if (share_.whole_items + warp < share_.items)
      activate(run_of(share_.whole_items + warp, plan_.stream.warps + warp * stages, 0, stages), stages);
  }

 private:
  __device__ Run run_of(int item, int slot_set, int stage, int end) const {
    const int place = share_.first_place + item;
    const int bundles = table_.by_groups().divide(place >> plan_.bundle_log2);
    const int tile = ((share_.first_bundle + bundles) << plan_.bundle_log2) + (place & ((1 << plan_.bundle_log2) - 1));
    return Run::of(table_.group((place >> plan_.bundle_log2) - bundles * table_.groups()), tile * plan_.tile_neurons,
                   slot_set << plan_.stream.group_log2, plan_.stream.column_of(stage), plan_.stream.column_of(end));
  }

  // Keeps memory busy while this kernel drains and the next one starts. That one begins with the first groups.
  __device__ void prefetch_down() const {
    const int index = blockIdx.x * plan_.stream.warps + warp;
    const int group = plan_.prefetches_per_expert.divide(index);
    if (plan_.prefetch_bytes == 0 || group >= table_.groups() || lane_index() != 0) return;
    const Matrix& down = step_.experts.down;
    const int64_t offset = int64_t{plan_.prefetches_per_expert.remainder(index)} * plan_.prefetch_bytes;
    prefetch_to_l2(down.weights.at(table_.group(group).expert(), 0) + offset,
                   min(int64_t{plan_.prefetch_bytes}, down.rows * down.weights.row_stride - offset));
  }

  const ExpertsStep& step_;
  const GateUpPlan& plan_;
  const ExpertTable& table_;
  const BlockShare& share_;
  Slot* slots_;  // a group's worth for each warp, then for each stage of each spread item
};

template <class Codec>
__global__ void __launch_bounds__(kMaxTileWarps* kWarpSize, 1)
    tile_gate_up(const __grid_constant__ ExpertsStep step, const __grid_constant__ GateUpPlan plan) {
  extern __shared__ __align__(kStageAlignment) uint8_t shared[];
  const ExpertTable table(shared, step, plan.stream);
  table.clear();
  wait_for_earlier_kernels();
  release_next_kernel();
  BlockShare& share = *reinterpret_cast<BlockShare*>(shared + SmemLayout::kBlockShare);
  L2Prefetcher l2_prefetch(step, step.experts.gate, plan.l2_prefetch);
  table.build(l2_prefetch, [&](int groups) { share = BlockShare(plan, groups); });

  const GateUpSchedule schedule(step, plan, table, share, shared);
  Pipeline<Codec, GateUpSchedule> pipeline(schedule, plan.stream, table, shared);
  pipeline.fill();
  pipeline.start();
  while (pipeline.current().exists()) {
    const Run run = pipeline.finish_run();
    if (schedule.is_whole_item(run)) schedule.activate(run, 1);
  }
  __syncthreads();
  schedule.activate_spread_items();
}

}  // namespace

void launch_gate_up(Launcher& launcher, const ExpertsStep& step, const GateUpPlan& plan) {
  with_codec(step.experts.format, [&]<class Codec>(Codec) {
    launcher.launch(tile_gate_up<Codec>, {dim3(plan.stream.blocks), plan.stream.warps, plan.stream.shared.bytes}, step,
                    plan);
  });
}

ExpertsStep with_neurons(ExpertsStep step, Workspace& workspace) {
  step.neurons = take_neurons(step, workspace);
  if (!step.experts.activation.gated()) step.experts.gate = step.experts.up;
  return step;
}

void launch_gate_up(Launcher& launcher, const ExpertsStep& step, const TilePlan& plan) {
  std::visit([&](const auto& kernel) { launch_gate_up(launcher, step, kernel); }, plan.gate_up);
}

void launch_down(Launcher& launcher, const ExpertsStep& step, const TilePlan& plan) {
  std::visit([&](const auto& kernel) { launch_down(launcher, step, kernel); }, plan.down);
}

void launch(Launcher& launcher, ExpertsStep step, const TilePlan& plan, Workspace& workspace) {
  step = with_neurons(step, workspace);
  launch_gate_up(launcher, step, plan);
  launch_down(launcher, step, plan);
}

}  // namespace wd::cuda
