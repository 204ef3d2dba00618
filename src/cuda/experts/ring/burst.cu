// The ring kernel's arithmetic for one or two tokens of a 4-bit layer, where the time is mostly start-up. There is no
// table, queue or ring: a block holds all of its weights, and multiplies them as they arrive.
//
//   gate/up: a block owns one strip, for one pair.
//   down:    a block owns 16 outputs of one token, and has a strip for each of its slots.
#include "cuda/experts/launch.h"
#include "cuda/experts/ring/codec.h"
#include "cuda/ptx/portable.cuh"
#include "ops/moe/block.h"

#ifdef WD_HAS_RING
#include "cuda/experts/ring/finish.cuh"
#include "cuda/experts/ring/inputs.cuh"
#include "cuda/experts/ring/metadata.cuh"
#endif

namespace wd::cuda {
namespace {

#ifdef WD_HAS_RING
// A strip that lies whole in shared memory, as one of the ring's stages would.
template <class Codec, int Warps>
class WholeStrip {
 public:
  __device__ __forceinline__ WholeStrip(const BurstPlan& plan, int index, int warp)
      : plan_(plan), base_(index * plan.strip_bytes), warp_(warp) {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const int row = thread() / 8 + 4 * Warps * i;
      const Matrix& matrix = phase().halves[row >= kHalfRows];
      const int source_row = min(first_row() + (phase().gated ? row % kHalfRows : row), matrix.rows - 1);
      rows_[i] = matrix.weights.at(0, source_row) + lane_byte();
      expert_strides_[i] = matrix.weights.expert_stride;
    }
    place_ = kept(shared_address(base_ + thread() / 8 * kBoxBytes + (lane_byte() ^ thread() / 8 % 8 * 16)));
  }

  __device__ int thread() const { return warp_ * kWarpSize + lane_index(); }
  __device__ int first_row() const { return blockIdx.y * phase().strip_rows; }

  __device__ __forceinline__ void aim(int expert) {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) rows_[i] += expert * expert_strides_[i];
  }

  // Asks for the next units of every row.
  __device__ __forceinline__ void request(int units) {
    const uint64_t policy = evict_first_policy();
#pragma unroll 1
    for (; units > 0; --units, place_ += kUnitBytes, bytes_left_ -= unit_bytes(kBits)) {
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        const int rows_on = i * 4 * Warps;
        const uint32_t place = (place_ ^ rows_on % 8 * 16) + rows_on * kBoxBytes;
#pragma unroll
        for (int byte = 0; byte < unit_bytes(kBits); byte += kBoxBytes) {
          copy_16_async(place + byte * kTileRows, rows_[i] + byte, byte < bytes_left_, policy);
        }
        rows_[i] += unit_bytes(kBits);
      }
    }
  }

  __device__ __forceinline__ void request_metadata(int expert) const {
    const StageLayout& layout = plan_.layout;
    const Stage stage{
        .band = {.group = Group::of(0, expert, 1), .row = first_row(), .strips = 1},
        .span = {.field_tables = base_ + layout.field_tables, .units = uint8_t(phase().units), .last = true},
        .order = {.metadata = base_ + layout.metadata,
                  .metadata_pitch = uint16_t(layout.metadata_pitch),
                  .second_field = uint16_t(layout.second_field)}};
    if (lane_index() < kTileRows) MetadataCopier<Codec>(phase()).copy(stage);
    __syncwarp();
  }

  __device__ __forceinline__ void request_inputs(const uint16_t* inputs) const {
#pragma unroll 1
    for (int column = 8 * thread(); column < phase().halves[0].columns; column += 8 * kWarpSize * Warps)
      copy_cached_async(shared_address(base_ + plan_.layout.inputs + 2 * column), inputs + column, true);
  }

  // Each thread sees to what it asked for.
  __device__ __forceinline__ void reorder_inputs() const {
#pragma unroll 2
    for (int column = 8 * thread(); column < phase().halves[0].columns; column += 8 * kWarpSize * Warps) {
      uint4& octet = shared_at<uint4>(base_ + plan_.layout.inputs + 2 * column);
      octet = in_four_bit_order(octet);
    }
  }

  using Sums = StripSums<Codec, 1, 1>;

  __device__ __forceinline__ void multiply(Sums& sums, int first_unit, int units) const {
    const StageSpan span{.weights = base_ + first_unit * kUnitBytes,
                         .field_tables = base_ + plan_.layout.field_tables,
                         .inputs = base_ + plan_.layout.inputs + first_unit * 2 * unit_columns(kBits),
                         .first_unit = uint16_t(first_unit),
                         .units = uint8_t(units)};
    sums.add(phase(), span, 0, 0, 1);
  }

  __device__ __forceinline__ void hand_in(const Sums& sums, int quarter) const {
    if (lane_index() % 4 == 0) quarter_sum(quarter, lane_index() / 4) = {sums.sums[0][0][0], sums.sums[0][0][2]};
  }

  // The first 16 threads have a row each, counted through both halves.
  __device__ __forceinline__ float result(float input_weight) const {
    const int half = thread() / kHalfRows % 2;
    const float2 dots = add_quarters<Codec>([&](int quarter) { return quarter_sum(quarter, thread() % kHalfRows); });
    RowExtras<Codec> extras;
    extras.read(phase(), half, base_ + plan_.layout.field_tables, thread() % kTileRows);
    const auto inputs = [&] { return &shared_at<uint16_t>(base_ + plan_.layout.inputs); };
    return extras.finish(phase(), half, half == 0 ? dots.x : dots.y, inputs, [&] { return input_weight; });
  }

 private:
  static constexpr int kBits = Codec::Element::kBits;
  static constexpr int kHalfRows = kTileRows / 2;
  static constexpr int kThreadRows = kWarpgroupWarps / Warps;
  static constexpr int kUnitBytes = kTileRows * unit_bytes(kBits);

  static __device__ int lane_byte() { return lane_index() % 8 * 16; }
  __device__ const RingPhase& phase() const { return plan_.phase; }
  __device__ float2& quarter_sum(int quarter, int row) const {
    return shared_at<float2>(base_ + plan_.sums + 8 * (kHalfRows * quarter + row));
  }

  const BurstPlan& plan_;
  uint32_t base_;
  int warp_;
  const uint8_t* rows_[kThreadRows];
  int64_t expert_strides_[kThreadRows];
  uint32_t place_;
  int bytes_left_ = phase().steps * (kRingStepColumns * kBits / 8) - lane_byte();
};
#endif

template <class Codec>
__global__ void __launch_bounds__(kWarpgroupWarps* kWarpSize, 8)
    burst_gate_up(const __grid_constant__ ExpertsStep step, const __grid_constant__ BurstPlan plan) {
#ifdef WD_HAS_RING
  using Strip = WholeStrip<Codec, kWarpgroupWarps>;
  const int pair = blockIdx.x;
  const int token = plan.top_k.divide(pair);
  const int slot = plan.top_k.remainder(pair);
  const int warp = warp_index();
  wait_for_earlier_kernels();
  release_next_kernel();
  const int expert = step.expert_of(token, slot);
  Strip strip(plan, 0, warp);
  if (expert < 0) return;

  // With every unit on its way at once, all would arrive late, and be multiplied only then.
  strip.aim(expert);
  strip.request(1);
  strip.request_inputs(step.x.row<uint16_t>(token));
  if (warp == blockIdx.y % kWarpgroupWarps) strip.request_metadata(expert);
  commit_copies();
  if (plan.units_ahead > 1) strip.request(1);
  typename Strip::Sums sums(warp, lane_index());
#pragma unroll 1
  for (int unit = 0; unit < plan.phase.units; ++unit) {
    commit_copies();
    plan.units_ahead > 1 ? wait_for_copies<1>() : wait_for_copies<0>();
    if (unit + plan.units_ahead < plan.phase.units) strip.request(1);
    if (unit == 0) strip.reorder_inputs();
    __syncthreads();
    strip.multiply(sums, unit, 1);
  }
  strip.hand_in(sums, warp);
  __syncthreads();
  if (warp != 0) return;

  const float mine = strip.result(step.input_weight(token, slot));
  const float other = __shfl_xor_sync(kAllLanes, mine, kTileRows / 2);
  if (lane_index() >= min(plan.phase.strip_rows, step.experts.intermediate - strip.first_row())) return;
  step.neurons.row<uint16_t>(pair)[strip.first_row() + widened_place(kBurstBits, lane_index())] =
      float_to_bf16(step.experts.activation(mine, plan.phase.gated ? other : mine));
#endif
}

template <class Codec, int SlotWarps>
__global__ void __launch_bounds__(kMostBurstSlots * kBurstSlotWarps * kWarpSize, 1)
    burst_down(const __grid_constant__ ExpertsStep step, const __grid_constant__ BurstPlan plan) {
#ifdef WD_HAS_RING
  using Strip = WholeStrip<Codec, SlotWarps>;
  const int token = blockIdx.x;
  const int slot = warp_index() / SlotWarps;
  const int warp = warp_index() % SlotWarps;
  const int expert = __shfl_sync(kAllLanes, step.expert_of(token, slot), 0);
  const float weight = step.output_weight(token, slot);
  Strip strip(plan, slot, warp);
  if (expert >= 0) {
    strip.aim(expert);
    strip.request(plan.phase.units);
    if (warp == slot / 2 % SlotWarps) strip.request_metadata(expert);
  }
  wait_for_earlier_kernels();
  release_next_kernel();

  float* const shares = &shared_at<float>(step.top_k * plan.strip_bytes);
  float share = 0;
  if (expert >= 0) {
    const auto meet_slot = [&] { sync_threads(1 + slot, SlotWarps * kWarpSize); };
    strip.request_inputs(step.neurons.row<uint16_t>(token * step.top_k + slot));
    commit_copies();
    wait_for_copies<0>();
    meet_slot();
#pragma unroll 1
    for (int quarter = warp; quarter < kWarpgroupWarps; quarter += SlotWarps) {
      typename Strip::Sums sums(quarter, lane_index());
      strip.multiply(sums, 0, plan.phase.units);
      strip.hand_in(sums, quarter);
    }
    meet_slot();
    if (warp == 0) share = weight * strip.result(1);
  }
  if (strip.thread() < kTileRows) shares[slot * kTileRows + strip.thread()] = share;
  __syncthreads();
  if (threadIdx.x >= min(kTileRows, step.experts.hidden - strip.first_row())) return;
  float sum = 0;
#pragma unroll 4
  for (int other = 0; other < step.top_k; ++other) sum += shares[other * kTileRows + threadIdx.x];
  step.store_output(token, strip.first_row() + threadIdx.x, sum);
#endif
}

}  // namespace

void launch(Launcher& launcher, ExpertsStep step, const BurstPlans& plans, Workspace& workspace) {
  step.neurons = take_neurons(step, workspace);
  const BurstPlan& gate_up = plans.gate_up;
  const BurstPlan& down = plans.down;
  with_ring_codec(step.experts, [&]<class Codec>(Codec) {
    if constexpr (Codec::Element::kBits == kBurstBits) {
      launcher.launch(burst_gate_up<Codec>,
                      {dim3(step.pairs(), gate_up.phase.strips), gate_up.warps, gate_up.shared_bytes, true}, step,
                      gate_up);
      launcher.launch(down.warps == step.top_k ? burst_down<Codec, 1> : burst_down<Codec, kBurstSlotWarps>,
                      {dim3(step.tokens, down.phase.strips), down.warps, down.shared_bytes, true}, step, down);
    }
  });
}

}  // namespace wd::cuda
