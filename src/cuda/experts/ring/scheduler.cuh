// The warp that cuts a block's share of the step into stages, and finds each a place in the ring.
//
// The down weights depend only on the ids, so they follow the gate/up weights with no pause. This warp runs far ahead
// of the others, so it also has the time to announce the block's neurons. Blocks drift apart, so the last leg may be
// left for them to claim, a few strips at a time.
#pragma once

#include "cuda/experts/ring/grid_barrier.cuh"
#include "cuda/experts/ring/share.cuh"

namespace wd::cuda {

// Walks over a block's stages.
template <int Bits>
class StageCursor {
 public:
  __device__ StageCursor(const RingPlan& plan, const RingTable& table) : plan_(plan), table_(table) {}

  __device__ int leg() const { return leg_; }
  __device__ int weight_bytes() const { return layout_.field_tables; }
  __device__ int bytes() const { return layout_.bytes; }

  __device__ Stage stage_at(uint32_t offset, uint32_t passed, uint32_t landed) const {
    const int row = (band_first_ + strip_) * phase().strip_rows;
    return {
        {group_, row, kind(), uint8_t(strips_), uint8_t(warps()), owner_, uint8_t(warp_), uint8_t(leg_),
         uint8_t(ended_rounds_)},
        {offset, offset + layout_.field_tables, offset + layout_.inputs, uint16_t(unit_), uint8_t(units_), last()},
        {passed, landed, offset + layout_.metadata, uint16_t(layout_.metadata_pitch), uint16_t(layout_.second_field)}};
  }

  // Moves on to the next leg that has strips left, and sizes the stage.
  // claim() returns the number of the first strip that it took, among those of the odd groups.
  template <class Claim>
  __device__ __forceinline__ void settle(const Claim& claim) {
    const int earlier_leg = leg_;
    find_stage(claim);
    ended_rounds_ = plan_.launch == RingLaunch::kWhole ? rounds_before(leg_) ^ rounds_before(earlier_leg) : 0;
  }

  __device__ __forceinline__ void advance() {
    unit_ += units_;
    if (unit_ < phase().units) return;
    unit_ = 0;
    warp_ = (warp_ + warps()) % kConsumerWarps;
    pass_strips(strips_);
  }

 private:
  static __device__ int rounds_before(int leg) { return (1 << min(max(leg, 0), kRounds)) - 1; }

  __device__ StageKind kind() const { return StageKind(leg_ / uint32_t{kRounds}); }
  __device__ const RingPhase& phase() const { return plan_.phases[leg_ >= kRounds]; }
  __device__ int leg_step() const { return plan_.rounds == kRounds ? 1 : kRounds; }
  __device__ int warps() const { return owner_ == kLoneWarp ? strips_ : strips_ * kWarpgroupWarps << owner_; }
  __device__ bool last() const { return unit_ + units_ == phase().units; }
  __device__ int band_width() const { return min(phase().band_strips, phase().strips - band_first_); }

  // A slow strip claimed last would keep the whole grid waiting.
  __device__ int round() const {
    return table_.group(group_index_).size() > plan_.most_late_pairs ? 0 : group_index_ & (plan_.rounds - 1);
  }
  __device__ bool claims() const { return leg_ == kEndLeg - 1 && plan_.claim_strips != 0; }

  template <class Claim>
  __device__ __forceinline__ void find_stage(const Claim& claim) {
#pragma unroll 1
    while (left_ == 0 || round() != leg_ % uint32_t{kRounds}) {
      if (left_ != 0) {
        pass_strips(min(band_width() - strip_, left_));
        continue;
      }
      if (claims() && groups_ > 1) {
        const int first = claim();
        go_to(first, min(first + plan_.claim_strips, groups_ / kRounds * phase().strips), groups_ / kRounds);
        group_index_ = group_index_ * kRounds + 1;
        if (left_ != 0) continue;
      }
      leg_ += leg_step();
      layout_ = {};
      if (leg_ == (plan_.launch == RingLaunch::kGateUp ? kRounds : kEndLeg)) {
        leg_ = kEndLeg;
        return;
      }
      if (leg_ % kRounds == 0) find_share();
      if (!claims()) go_to(first_, end_, groups_);
    }
    if (unit_ == 0) start_band();
    units_ = min(units_, phase().units - unit_);
    layout_ = phase().lay_out(Bits, strips_, units_, group_.size(), last());
  }

  __device__ __forceinline__ void start_band() {
    group_ = table_.group(group_index_);
    const int pairs = group_.size();
    const int size = 32 - __clz(pairs - 1);
    strips_ = min(min(band_width() - strip_, left_), int{phase().most_strips[size]});
    units_ = phase().stage_units[strips_ - 1][size];
    if (phase().lone_warps && pairs <= kLonePairs && units_ == phase().units) {
      owner_ = kLoneWarp;
    } else {
      owner_ = pairs > plan_.warpgroup_pairs ? kTwoWarpgroups : kOneWarpgroup;
      warp_ = (warp_ + kWarpgroupWarps - 1) & (kConsumerWarps - kWarpgroupWarps);
    }
  }

  __device__ __forceinline__ void pass_strips(int count) {
    left_ -= count;
    strip_ += count;
    if (strip_ < band_width()) return;
    strip_ = 0;
    group_index_ += claims() ? kRounds : 1;
    if (group_index_ >= groups_) group_index_ = claims() ? 1 : 0, band_first_ += phase().band_strips;
  }

  __device__ __forceinline__ void find_share() {
#pragma unroll 1
    for (int next = 0; next < 2; ++next) first_ = end_, end_ = shares_.first_strip(phase(), blockIdx.x + next);
  }

  // A run of the strips of that many groups.
  __device__ __forceinline__ void go_to(int first, int end, int groups) {
    left_ = max(end - first, 0);
    if (left_ == 0) return;
    band_first_ = first / uint32_t(groups * phase().band_strips) * phase().band_strips;
    const uint32_t place = first - band_first_ * groups;
    group_index_ = place / uint32_t(band_width());
    strip_ = place - group_index_ * band_width();
  }

  const RingPlan& plan_;
  const RingTable& table_;
  const StripShares shares_{plan_, table_};
  const int groups_ = table_.groups();
  // One step before the first.
  int leg_ = (plan_.launch == RingLaunch::kDown ? kRounds : 0) - leg_step();
  int ended_rounds_ = 0;
  int first_ = 0;  // of the block's strips
  int end_ = 0;
  int left_ = 0;
  int band_first_ = 0;
  int group_index_ = 0;
  int strip_ = 0;  // in the band
  int unit_ = 0;
  int warp_ = 0;
  StripOwner owner_ = kOneWarpgroup;
  Group group_{};
  int strips_ = 0;
  int units_ = 0;
  StageLayout layout_{};
};

// A stage's bytes. Positions count every byte that the ring has been through, so they tell what overlaps.
struct RingPlace {
  uint32_t offset;
  uint32_t position;
  uint32_t bytes;

  __device__ uint32_t end() const { return position + bytes; }

  // No stage wraps around.
  __device__ RingPlace next(uint32_t next_bytes, uint32_t ring_bytes) const {
    if (offset + bytes + next_bytes <= ring_bytes) return {offset + bytes, end(), next_bytes};
    return {0, position - offset + ring_bytes, next_bytes};
  }
};

template <int Bits>
__device__ __forceinline__ void schedule_stages(const RingPlan& plan, const RingTable& table) {
  const uint32_t ring_bytes = plan.ring_bytes;
  RingQueue queue;
  RingPlace place{};
  uint32_t slot_position = 0;  // lane s has slot s's
  uint32_t weights_since = 0;  // from that slot's stage on
  int slot_leg = 0;
  const GridBarrier grid(plan);
  bool counts_are_clear = false;
  const auto await_counts = [&] {
    if (!counts_are_clear) grid.wait_until_prepared();
    counts_are_clear = true;
  };
  int round = plan.launch == RingLaunch::kWhole ? 0 : kRounds;  // the next to announce
  // The warpgroups must have been told of a stage of that leg.
  const auto announce_rounds_before = [&](int leg) {
#pragma unroll 1
    for (; round < min(leg, kRounds); ++round) {
      await_counts();
      sync_threads(kNeuronsBarrier + round, kNeuronsThreads);
      grid.arrive(round);
    }
  };
  // A down stage is not passed until every block has announced its round.
  const auto announce_rounds_of = [&](uint32_t stage) {
    announce_rounds_before(__shfl_sync(kAllLanes, slot_leg, stage % kRingSlots));
  };
  // As late as keeps the loaders busy, so that a slow block takes less. In 4 bits it is the warpgroups that lag.
  constexpr uint32_t kClaimLead = Bits == 4 ? 4 : 3;  // stages
  const auto claim = [&] {
    await_counts();
    if (queue.index() >= kClaimLead) {
      announce_rounds_of(queue.index() - kClaimLead);
      const RingQueue earlier(queue.index() - kClaimLead);
      Bits == 4 ? earlier.wait_until_passed() : earlier.wait_until_landed();
    }
    return grid.claim_strips();
  };
  for (StageCursor<Bits> cursor(plan, table);; cursor.advance()) {
    cursor.settle(claim);
    place = place.next(cursor.bytes(), ring_bytes);
    // The latest stages may stay, as far back as they leave room.
    const uint32_t index = queue.index();
    const uint32_t age = (index - 1 - lane_index()) % kRingSlots;
    const bool stays = age < min(index, RingQueue::kMostStages - 1) && place.end() - slot_position <= ring_bytes;
    const uint32_t passed = index - __popc(__ballot_sync(kAllLanes, stays));
    weights_since += cursor.weight_bytes();
    const uint32_t landed = index - __popc(__ballot_sync(kAllLanes, stays && weights_since <= plan.window_bytes));
    if (uint32_t(lane_index()) == index % kRingSlots)
      slot_position = place.position, weights_since = cursor.weight_bytes(), slot_leg = cursor.leg();
    if (index >= RingQueue::kMostStages) {
      announce_rounds_of(index - RingQueue::kMostStages);
      RingQueue(index - RingQueue::kMostStages).wait_until_passed();
    }
    queue.publish(cursor.stage_at(kTableOffset + plan.shared.rings + place.offset, passed, landed));
    if (cursor.leg() == kEndLeg) break;
  }
  announce_rounds_before(kEndLeg);
}

}  // namespace wd::cuda
