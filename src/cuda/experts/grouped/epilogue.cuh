// From a warp's results to neurons, or to pairs' outputs. A lane holds two rows, for pairs 2 (lane % 4) and the next in
// every eight.
#pragma once

#include "cuda/experts/grouped/weights.cuh"

namespace wd::cuda {

// Keep: whether the outputs are few enough that L2 may hold them until they are summed.
template <int Bits, int Sums, bool Keep>
struct TileEpilogue {
  const GroupedWork& work;
  const GroupMember* members;
  const float (&results)[Sums];
  const RowExtras (&extras)[2];
  int pairs;
  int tile;
  ThreadRows<Bits> rows{work.phase};

  __device__ __forceinline__ void store() const {
    const Activation& given = work.activation;
    if (work.phase.rows == TileRows::kDown) return store_outputs();
    // The commonest activation takes half of the instructions, once the compiler knows that it is that.
    if (given.kind == WD_SWIGLU && !work.weighs_inputs) {
      if (given.limit == INFINITY && given.gate_limit == INFINITY)
        return store_neurons<true>({WD_SWIGLU, given.alpha, given.beta, INFINITY, INFINITY}, 1);
      return store_neurons<true>({WD_SWIGLU, given.alpha, given.beta, given.limit, given.gate_limit}, 1);
    }
#pragma unroll 1
    for (int which = work.phase.gated() ? 1 : 0; which < 2; ++which) store_neurons<false>(given, which);
  }

 private:
  struct alignas(16) TwoMembers {
    GroupMember of[2];
  };
  __device__ TwoMembers lane_members(int first) const {
    return reinterpret_cast<const TwoMembers*>(members + first)[rows.lane() % 4];
  }
  // A branch that may diverge would cost the whole kernel its uniform registers.
  __device__ int octet_start(int which) const { return __shfl_sync(kAllLanes, rows.octet_start(tile, which), 0); }
  __device__ const uint8_t* output_row(const uint8_t* column, int pair) const {
    return offset_by(column, pair, static_cast<int>(work.outputs.stride));
  }

  // A lane's rows go side by side, so that the warp writes 64 bytes of a pair.
  __device__ __forceinline__ void store_outputs() const {
    const int first_row = octet_start(0);
    if (first_row >= work.phase.padded_rows) return;
    const int lane_pairs = pairs - rows.lane() % 4 * 2;
    const uint8_t* column =
        work.outputs.data + 4 * (first_row - work.phase.first_tile * 2 * work.phase.half_rows) + rows.lane() / 4 * 8;
    // No load moves above a store, so the members are read ahead.
    TwoMembers ahead[2] = {lane_members(0), lane_members(8)};
#pragma unroll
    for (int first = 0; first < 2 * Sums; first += 8) {
      if (first % 16 == 0 && first >= pairs) break;
      const TwoMembers two = ahead[first / 8 % 2];
      if (first + 16 < 2 * Sums) ahead[first / 8 % 2] = lane_members(first + 16);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float2 outputs{extras[0].finish(results[first / 2 + i]), extras[1].finish(results[first / 2 + 2 + i])};
        const uint8_t* place = output_row(column, two.of[i].pair);
        const bool wanted = first + i < lane_pairs;
        Keep ? store_to_keep(place, outputs, wanted) : store_global(place, outputs, wanted);
      }
    }
  }

  // Of one octet of rows. Places that have no neuron get zeros, since down multiplies them too.
  template <bool Plain>
  __device__ __forceinline__ void store_neurons(const Activation& activation, int which) const {
    const GroupedPhase& phase = work.phase;
    const int first_row = octet_start(which);
    if (first_row + phase.row_lead >= phase.padded_rows) return;
    const bool exists = uint32_t(first_row) < uint32_t(phase.halves[0].rows);
    const int place = place_of_column(Bits, first_row + phase.row_lead + rows.row_in_octet(rows.lane() % 4 * 2));
    const uint8_t* column = work.outputs.data + 2 * place;
    const auto store_eight = [&](int first, const float* four) {
      const auto neuron = [&](int i) {
        if constexpr (Plain) return activation(extras[0].finish(four[i]), extras[1].finish(four[2 + i]));
        const float weight = lane_members(first).of[i].input_weight;
        const float low = extras[0].finish(four[i], weight);
        return activation(low, which == 0 ? low : extras[1].finish(four[2 + i], weight));
      };
      // A quad then holds the eight neurons of one pair.
      const uint32_t neurons = transposed(round_to_bf16_pair(neuron(0), neuron(1)));
      const int member = first + rows.lane() / 4;
      store_global(output_row(column, members[member].pair), exists ? neurons : 0, member < pairs);
    };
    // Registers cannot be indexed, so a run is copied out. That keeps the code small.
    constexpr int kRun = Sums % 24 == 0 ? 24 : (Sums % 16 == 0 ? 16 : 8);
#pragma unroll 1
    for (int first = 0; first < pairs; first += 2 * kRun) {
      float run[kRun];
      with_index<0, Sums / kRun - 1>(first / (2 * kRun), [&](auto index) {
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          asm volatile("mov.f32 %0, %1;" : "=f"(run[i]) : "f"(results[kRun * index.value + i]));
      });
#pragma unroll
      for (int i = 0; i < kRun; i += 4) {
        if (i == 8 && first + 16 >= pairs) break;
        store_eight(first + 2 * i, run + i);
      }
    }
  }
};

}  // namespace wd::cuda
