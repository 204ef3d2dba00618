// One warp's share of a panel: the experts' stages and widening, against one or four mma columns of 8 tokens.
#pragma once

#include "cuda/linear/panel.cuh"

namespace wd::cuda {

template <class Build>
class WarpProduct {
 public:
  // Asks for as many stages as the warp holds, and works out all that can be before the wait.
  __device__ __forceinline__ WarpProduct(const Projection& work, const Panel& panel, uint8_t* shared, int warp)
      : work_(work),
        plan_(work.plan),
        panel_(panel),
        shared_(shared),
        source_(*panel.low, *panel.high),
        warp_(warp),
        buffers_(__cvta_generic_to_shared(shared) + warp * Build::kStageBytes) {
    if (warp >= plan_.summing_warps) return;
    source_.aim(panel.tile(0));
    load_scales(stored_[0], warp);
    load_scales(stored_[1], warp + plan_.summing_warps);
#pragma unroll 1
    for (int slot = 0; slot < plan_.depth; ++slot) copy(slot, warp + slot * plan_.summing_warps);
    const int column = warp * Shape::kColumns + lane_index() % 4 * kOctet;
    inputs_ = pinned(work.inputs.row<uint16_t>(panel.first_token + lane_index() / 4) + column);
    columns_left_ = pinned(lane_index() / 4 < panel.tokens ? work.call.input.width - column : 0);
    reading_ = pinned(buffers_ + reading_place<Codec>());
  }

  __device__ __forceinline__ void request_inputs() {
#pragma unroll
    for (int step = 0; step < kWindow; ++step) load_inputs(octets_[step], step);
  }

  // Leaves each tile's sums over its first stage, as [token][row] pairs of both halves.
  __device__ __forceinline__ void multiply() {
    if (warp_ >= plan_.summing_warps) return;
    int slot = 0;
    int stage = warp_;
#pragma unroll 1
    do {
      if (plan_.depth == 1) wait_for_copies<0>();
      wait_for_copies<1>();
      __syncwarp();
      multiply_stage(reading_ + offset_of(slot, 0));
      __syncwarp();
      copy(slot, stage + plan_.depth * plan_.summing_warps);
      stored_[0] = stored_[1];
      load_scales(stored_[1], stage + 2 * plan_.summing_warps);
      slot = plan_.depth - 1 - slot;
      inputs_ += round_columns();
      columns_left_ -= round_columns();
    } while ((stage += plan_.summing_warps) < plan_.stages);
    store();
  }

 private:
  using Codec = typename Build::Codec;
  using Shape = StageShape<Codec>;
  using Element = typename Codec::Element;
  using Sums = float[Build::kTokenTiles][4];  // in the mma's layout
  using Octets = uint4[Build::kTokenTiles];
  static constexpr bool kSpanSums = Build::kScalesStages && Shape::kScalesSums;
  // The steps whose inputs are on their way. With few tokens, a warp of a decode step then makes one trip to L2.
  static constexpr int kWindow =
      (Build::kMany ? 4 : 8) / (Build::kScalesStages && (Build::kMany || Shape::kSpan < 128) ? 2 : 1);

  __device__ __forceinline__ int round_columns() const { return plan_.summing_warps * Shape::kColumns; }
  __device__ __forceinline__ uint32_t offset_of(int slot, int tile) const {
    return (slot * Build::tiles(plan_) + tile) * plan_.summing_warps * Build::kStageBytes;
  }

  __device__ __forceinline__ void copy(int slot, int stage) {
    if (stage < plan_.stages) {
#pragma unroll 1
      for (int tile = 0; tile < Build::tiles(plan_); ++tile) {
        if constexpr (Build::kMostTiles > 1) source_.aim(panel_.tile(tile));
        source_.copy(buffers_ + offset_of(slot, tile), stage * Shape::kColumns, plan_.wide);
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void load_scales(StoredScales<Codec>& stored, int stage) const {
    if (Build::kScalesStages && stage < plan_.stages) source_.load_scales(stored, stage * Shape::kColumns);
  }

  // `step` counts on from the warp's current stage into its later ones.
  __device__ __forceinline__ void load_inputs(Octets& octets, int step) const {
    const int later = step / Shape::kSteps * round_columns();
    const int within = step % Shape::kSteps * kStepColumns;
#pragma unroll
    for (int tile = 0; tile < Build::kTokenTiles; ++tile) {
      const auto* row = reinterpret_cast<const uint8_t*>(inputs_ + later) + tile * kFewTokens * work_.inputs.stride;
      const bool exists = tile == 0 || tile * kFewTokens + lane_index() / 4 < panel_.tokens;
      octets[tile] = load_vector_or_zeros(row + within * sizeof(uint16_t), exists && within < columns_left_ - later);
    }
  }

  __device__ __forceinline__ void multiply_stage(uint32_t first) {
    const StageScales<Codec> scales(stored_[0], scale_dtype_of<Codec>(*panel_.low));
    NanWatch<Element> watches[2];
    Sums span_sums = {};
#pragma unroll
    for (int pair = 0; pair < Shape::kSteps; pair += 2) {
#pragma unroll
      for (int tile = 0; tile < Build::kMostTiles; ++tile) {
        if (!Build::has_tile(plan_, tile)) continue;
        uint32_t words[2][2][Widen<Element>::kWords];
        load_two_steps<Codec>(words, first + offset_of(0, tile), pair);
        multiply_step(sums_[tile], span_sums, words[0], pair, scales, watches);
        multiply_step(sums_[tile], span_sums, words[1], pair + 1, scales, watches);
      }
      load_inputs(octets_[pair % kWindow], pair + kWindow);
      load_inputs(octets_[(pair + 1) % kWindow], pair + 1 + kWindow);
    }
    // Where the window holds two stages, the next one's inputs come to the front.
#pragma unroll
    for (int step = Shape::kSteps; step < kWindow; ++step) {
      const uint4 later = octets_[step - Shape::kSteps][0];
      octets_[step - Shape::kSteps][0] = octets_[step][0];
      octets_[step][0] = later;
    }
  }

  __device__ __forceinline__ void multiply_step(Sums& sums, Sums& span_sums,
                                                const uint32_t (&words)[2][Widen<Element>::kWords], int step,
                                                const StageScales<Codec>& scales,
                                                NanWatch<Element> (&watches)[2]) const {
    const uint32_t operands = scales.operands(step);
    Bf16Pairs rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] = Widen<Element>::octet(words[half], doubled_half(operands, half));
      watches[half].look_at(words[half]);
      if (step == Shape::kSteps - 1) watches[half].spoil(rows[half]);
    }
#pragma unroll
    for (int tile = 0; tile < Build::kTokenTiles; ++tile) {
      const uint4& octet = octets_[step % kWindow][tile];
      const Bf16Pairs x = in_widened_order<Element>({{octet.x, octet.y, octet.z, octet.w}});
      float (&into)[4] = kSpanSums ? span_sums[tile] : sums[tile];
      mma(into, rows[0].pair[0], rows[1].pair[0], rows[0].pair[1], rows[1].pair[1], x.pair[0], x.pair[1]);
      mma(into, rows[0].pair[2], rows[1].pair[2], rows[0].pair[3], rows[1].pair[3], x.pair[2], x.pair[3]);
    }
    if (!kSpanSums || (step + 1) * kStepColumns % Shape::kSpan != 0) return;
    const float factors[2] = {scales.factor(0, step), scales.factor(1, step)};
#pragma unroll
    for (int i = 0; i < 4 * Build::kTokenTiles; ++i) {
      sums[i / 4][i % 4] = fmaf(span_sums[i / 4][i % 4], factors[i % 4 / 2], sums[i / 4][i % 4]);
      span_sums[i / 4][i % 4] = 0;
    }
  }

  __device__ __forceinline__ void store() const {
    const auto restored = [](float sum) {
      if constexpr (Shape::kScalesOperand) sum = __fmul_rn(sum, Widen<Element>::kShrink);
      return sum;
    };
    const int quad = lane_index() / 4;
#pragma unroll
    for (int tile = 0; tile < Build::kMostTiles; ++tile) {
      if (!Build::has_tile(plan_, tile)) continue;
      auto* parts = reinterpret_cast<float2*>(shared_ + warp_ * Build::kStageBytes + offset_of(0, tile));
#pragma unroll
      for (int i = 0; i < 2 * Build::kTokenTiles; ++i) {
        const float (&sums)[4] = sums_[tile][i / 2];
        const int token = i / 2 * kFewTokens + lane_index() % 4 * 2 + i % 2;
        parts[token * kHalfRows + quad] = {restored(sums[i % 2]), restored(sums[2 + i % 2])};
      }
    }
  }

  const Projection& work_;
  const LinearPlan& plan_;
  const Panel& panel_;
  uint8_t* shared_;
  StageSource<Codec, false> source_;
  int warp_;
  uint32_t buffers_;
  uint32_t reading_ = 0;
  const uint16_t* inputs_ = nullptr;  // the lane's first, in the current stage
  int columns_left_ = 0;              // from there; none for a token past the end
  StoredScales<Codec> stored_[2]{};
  Octets octets_[kWindow];
  Sums sums_[Build::kMostTiles] = {};
};

}  // namespace wd::cuda
