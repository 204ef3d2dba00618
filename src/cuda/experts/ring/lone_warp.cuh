// One warp takes a whole down strip. Where rows are short, a warpgroup would spend as long on adding up its warps' sums
// as on making them. The warp goes through the quarters in a warpgroup's order, so the bits are the same.
#pragma once

#include "cuda/experts/ring/finish.cuh"

namespace wd::cuda {

template <class Codec>
__device__ __forceinline__ void serve_alone(const ExpertsStep& step, const RingPlan& plan, const RingTable& table,
                                            const Band& band, const StageSpan& span, int strip) {
  constexpr int kTiles = 2;
  const RingPhase& phase = plan.phases[kDownPhase];
  const uint32_t lane = fresh_lane_index();
  const int pairs = band.group.size();
  float dots[kTiles][4];
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) dots[i / 4][i % 4] = -0.0F;  // adding to it changes no bit
#pragma unroll 1
  for (int quarter = 0; quarter < kWarpgroupWarps; ++quarter) {
    StripSums<Codec, kTiles, 1> part(quarter, lane);
    part.add(phase, span, strip, 0, pairs);
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) dots[i / 4][i % 4] += part.sums[0][i / 4][i % 4];
  }

  RowExtras<Codec> extras[2 * kTiles];
#pragma unroll
  for (int rows = 0; rows < 2 * kTiles; ++rows)
    extras[rows].read(phase, 0, span.field_tables + strip * phase.field_table_bytes, 8 * rows + lane / 4);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int member = lane % 4 * 2 + i;
    if (member >= pairs) break;
    const uint32_t pair = table.member(band.group, member);
    const float weight = step.experts.weight_on_input ? 1.0F : pair_weight(plan, pair);
    float* outputs = plan.scratch.pair_outputs.row<float>(pair) + band.row + strip * kTiles * kTileRows + lane / 4;
#pragma unroll
    for (int rows = 0; rows < 2 * kTiles; ++rows) {
      const float dot = unshrunk<Codec>(dots[rows % kTiles][rows / kTiles * 2 + i]);
      const auto inputs = [&] { return step.neurons.row<uint16_t>(pair); };
      outputs[8 * rows] = weight * extras[rows].finish(phase, 0, dot, inputs, [] { return 1.0F; });
    }
  }
  __syncwarp();
}

}  // namespace wd::cuda
