// From a warp's sums to neurons, or to each pair's weighted share of y. A lane holds row lane / 4 of both halves, for
// pairs 2 (lane % 4) and the next in every eight.
#pragma once

#include "cuda/experts/grouped/weights.cuh"

namespace wd::cuda {

struct TileEpilogue {
  const GroupedLaunch& launch;
  const Task& task;
  const RowExtras (&extras)[2];
  int pairs;
  int tile;
  ConsumerThread thread{};

  template <int Bits, int Sums>
  __device__ __forceinline__ void store(const float (&sums)[Sums]) const {
    if (launch.phase.rows == TileRows::kDown) return store_outputs(sums);
    if (launch.phase.rows == TileRows::kGateAndUp) return store_neurons<Bits, true>(sums);
    store_neurons<Bits, false>(sums);
  }

 private:
  struct alignas(16) TwoMembers {
    GroupMember of[2];
  };
  __device__ TwoMembers lane_members(int first) const {
    return reinterpret_cast<const TwoMembers&>(task.member(first + int(thread.lane()) % 4 * 2));
  }

  // Calls visit(first pair, its four sums) for every eight pairs. The loop keeps the code small.
  template <int Sums, class Visitor>
  __device__ __forceinline__ void for_each_eight(const float (&sums)[Sums], const Visitor& visit) const {
#pragma unroll 1
    for (int first = 0; first < pairs; first += 32) {
      float some[4][4];
      with_index<0, Sums / 16 - 1>(first / 32, [&](auto index) {
#pragma unroll
        for (int i = 0; i < 16; ++i)
          asm volatile("mov.f32 %0, %1;" : "=f"(some[i / 4][i % 4]) : "f"(sums[16 * index.value + i]));
      });
      visit(first, some[0]), visit(first + 8, some[1]);
      if (first + 16 < pairs) visit(first + 16, some[2]), visit(first + 24, some[3]);
    }
  }

  __device__ float weight_of(const GroupMember& member) const { return launch.weighs ? member.weight : 1.0F; }

  // The halves are neighbouring rows, so a quad's lanes write 64 bytes of a pair.
  template <int Sums>
  __device__ __forceinline__ void store_outputs(const float (&sums)[Sums]) const {
    const int row = launch.phase.row_at(0, tile, thread.warp(), 0, int(thread.lane()) / 4);
    const int lane_pairs = row < launch.phase.halves[0].rows ? pairs - int(thread.lane()) % 4 * 2 : 0;
    const uint8_t* column = launch.outputs.data + 4 * row;
    for_each_eight(sums, [&](int first, const float (&four)[4]) {
      const TwoMembers members = lane_members(first);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto output = [&](int half) {
          return weight_of(members.of[i]) * (four[2 * half + i] + extras[half].bias);
        };
        const uint8_t* to = offset_by(column, members.of[i].pair, static_cast<int>(launch.outputs.stride));
        store_global(to, float2{output(0), output(1)}, first + i < lane_pairs);
      }
    });
  }

  // Places that have no neuron get zeros, since down multiplies them too.
  template <int Bits, bool Gated, int Sums>
  __device__ __forceinline__ void store_neurons(const float (&sums)[Sums]) const {
    const GroupedPhase& phase = launch.phase;
    Activation activation = launch.activation;
    activation.kind = !Gated ? WD_RELU2 : (activation.kind == WD_SWIGLU ? WD_SWIGLU : WD_GEGLU_TANH);
#pragma unroll
    for (int half = Gated ? 1 : 0; half < 2; ++half) {
      const int place = phase.neuron_place(tile, thread.warp(), half);
      const bool exists =
          uint32_t(phase.row_at(Bits, tile, thread.warp(), half, int(thread.lane()) / 4)) < phase.halves[0].rows;
      const int lane_pairs = place < phase.neuron_places ? pairs - int(thread.lane()) / 4 : 0;
      const uint8_t* column = launch.outputs.data + 2 * place + int(thread.lane()) % 4 * 4;
      for_each_eight(sums, [&](int first, const float (&four)[4]) {
        const TwoMembers members = lane_members(first);
        const auto neuron = [&](int i) {
          const auto result = [&](int of) { return fmaf(four[2 * of + i], weight_of(members.of[i]), extras[of].bias); };
          return activation(Gated ? result(0) : 0.0F, result(half));
        };
        // A quad then holds the eight neurons of one pair.
        const uint32_t neurons = transposed(exists ? round_to_bf16_pair(neuron(0), neuron(1)) : 0);
        const int pair = task.member(first + int(thread.lane()) / 4).pair;
        store_global(offset_by(column, pair, static_cast<int>(launch.outputs.stride)), neurons, first < lane_pairs);
      });
    }
  }
};

}  // namespace wd::cuda
