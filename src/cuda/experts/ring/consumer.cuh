// A warpgroup of four warps multiplies the strips that fall to it, and passes the other stages.
#pragma once

#include "cuda/experts/ring/lone_warp.cuh"
#include "cuda/experts/ring/output.cuh"

namespace wd::cuda {

template <class Codec>
class Consumer {
 public:
  __device__ Consumer(const ExpertsStep& step, const RingPlan& plan, const RingTable& table, int warp)
      : step_(step), plan_(plan), table_(table), warp_(warp) {}

  __device__ __forceinline__ void run() {
    for (;;) {
      queue_.wait_until_described();
      const Band band = queue_.band();
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        if ((band.ended_rounds >> round & 1) != 0) arrive_at_threads(kNeuronsBarrier + round, kNeuronsThreads);
      }
      if (band.kind == kEndStage) return;
      if (band.turn_of(warp_) >= band.warps) {
        queue_.pass();
        continue;
      }
      const int pairs = ConsumerSeat{warp_, 0}.pairs(band, kMostPairs);
      if (!Codec::kExceptions && band.owner == kLoneWarp) {
        queue_.wait_until_full();
        serve_alone<Codec>(step_, plan_, table_, band, queue_.span(), band.turn_of(warp_));
        queue_.release();
      } else if (plan_.phases[band.kind].tiles == 1) {
        serve<1, 1>(band);
      } else if (pairs <= 8) {
        serve<2, 1>(band);
      } else if (pairs <= 16 || kMostPairs == 16) {
        serve<2, 2>(band);
      } else if constexpr (kMostPairs > 16) {
        serve_many(band, pairs);
      }
    }
  }

 private:
  static constexpr int kMostPairs = most_warpgroup_pairs(Codec::Element::kBits, Codec::kScaleDtype);

  // Only in 4 bits, where the warpgroups set the pace, is one more copy of the loop worth its code.
  __device__ __forceinline__ void serve_many(const Band& band, int pairs) {
    if constexpr (Codec::Element::kBits == 4) {
      if (pairs <= 24) return serve<2, 3>(band);
    }
    serve<2, 4>(band);
  }

  template <int Tiles, int QuadPairs>
  __device__ __forceinline__ void serve(const Band& band) {
    const ConsumerSeat seat{warp_};
    const RingPhase& phase = plan_.phases[band.kind];
    StripSums<Codec, Tiles, QuadPairs> sums(seat.quarter(), seat.lane());
    for (;; queue_.release()) {
      queue_.wait_until_full();
      const StageSpan span = queue_.span();
      // Read afresh, where there are no registers for what follows from it.
      const Band mine = QuadPairs * 8 == kMostPairs ? queue_.band() : band;
      sums.add(phase, span, seat.strip(mine), seat.first_member(mine, kMostPairs), seat.pairs(mine, kMostPairs));
      if (span.last) break;
    }
    const StripOutput<Codec, Tiles> output(step_, plan_, queue_, warp_);
    queue_.release();
    output.finish(sums, table_);
  }

  const ExpertsStep& step_;
  const RingPlan& plan_;
  const RingTable& table_;
  uint32_t warp_;
  RingQueue queue_;
};

}  // namespace wd::cuda
