// The warp that cuts a block's share of the step into stages, and finds each a place in the ring.
//
// The down weights depend only on the ids, so they follow the gate/up weights with no pause. Memory is then kept busy
// by a ring's worth of them while the grid meets.
#pragma once

#include "cuda/ring_share.cuh"

namespace wd::cuda {

// Walks over a block's stages.
template <int Bits>
class StageCursor {
 public:
  __device__ StageCursor(const RingPlan& plan, const RingTable& table) : plan_(plan), table_(table) {}

  __device__ StageKind kind() const { return kind_; }
  __device__ int weight_bytes() const { return layout_.note_tables; }
  __device__ int bytes() const { return layout_.bytes; }

  __device__ Stage stage_at(uint32_t offset, uint32_t passed, uint32_t landed) const {
    return {{group_, (band_first_ + strip_) * phase().strip_rows, kind_, uint16_t(strips_), uint16_t(team_)},
            {offset, offset + layout_.note_tables, offset + layout_.inputs, uint16_t(unit_), uint8_t(units_), last()},
            {passed, landed, offset + layout_.notes, uint16_t(layout_.notes_pitch), uint16_t(layout_.second_note)}};
  }

  // Moves on to the next phase if this one is done, and sizes the stage.
  __device__ __forceinline__ void settle() {
#pragma unroll 1
    while (left_ == 0) {
      kind_ = kind_ == kBeforeStart                                         ? first_kind()
              : kind_ == kGateUpStage && plan_.launch == RingLaunch::kWhole ? kDownStage
                                                                            : kEndStage;
      layout_ = {};
      if (kind_ == kEndStage) return;
      find_share();
    }
    if (unit_ == 0) {
      group_ = table_.group(group_index_);
      const int size = 32 - __clz(group_.size() - 1);
      strips_ = min(min(band_width() - strip_, left_), int{phase().most_strips[size]});
      units_ = phase().stage_units[strips_ - 1][size];
    }
    units_ = min(units_, phase().units - unit_);
    layout_ = phase().lay_out(Bits, strips_, units_, group_.size(), last());
  }

  __device__ __forceinline__ void advance() {
    unit_ += units_;
    if (unit_ < phase().units) return;
    unit_ = 0;
    left_ -= strips_;
    team_ = (team_ + strips_) % kTeams;
    strip_ += strips_;
    if (strip_ < band_width()) return;
    strip_ = 0;
    if (++group_index_ == groups_) group_index_ = 0, band_first_ += kTeams;
  }

 private:
  static constexpr auto kBeforeStart = StageKind(-1);

  __device__ StageKind first_kind() const { return plan_.launch == RingLaunch::kDown ? kDownStage : kGateUpStage; }
  __device__ const RingPhase& phase() const { return plan_.phases[kind_ != kGateUpStage]; }
  __device__ bool last() const { return unit_ + units_ == phase().units; }
  __device__ int band_width() const { return min(kTeams, phase().strips - band_first_); }

  __device__ __forceinline__ void find_share() {
    int first = 0;
    int end = 0;
#pragma unroll 1
    for (int next = 0; next < 2; ++next) first = end, end = shares_.first_strip(phase().strips, blockIdx.x + next);
    left_ = end - first;
    if (left_ == 0) return;
    band_first_ = first / uint32_t(groups_ * kTeams) * kTeams;
    const uint32_t place = first - band_first_ * groups_;
    group_index_ = place / uint32_t(band_width());
    strip_ = place - group_index_ * band_width();
  }

  const RingPlan& plan_;
  const RingTable& table_;
  const StripShares shares_{plan_, table_};
  const int groups_ = table_.groups();
  StageKind kind_ = kBeforeStart;
  int left_ = 0;  // strips
  int band_first_ = 0;
  int group_index_ = 0;
  int strip_ = 0;  // in the band
  int unit_ = 0;
  int team_ = 0;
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
  for (StageCursor<Bits> cursor(plan, table);; cursor.advance()) {
    cursor.settle();
    place = place.next(cursor.bytes(), ring_bytes);
    // The latest stages may stay, as far back as they leave room.
    const uint32_t index = queue.index();
    const uint32_t age = (index - 1 - lane_index()) % kRingSlots;
    const bool stays = age < min(index, RingQueue::kMostStages - 1) && place.end() - slot_position <= ring_bytes;
    const uint32_t passed = index - __popc(__ballot_sync(kAllLanes, stays));
    weights_since += cursor.weight_bytes();
    const uint32_t landed = index - __popc(__ballot_sync(kAllLanes, stays && weights_since <= plan.window_bytes));
    if (uint32_t(lane_index()) == index % kRingSlots)
      slot_position = place.position, weights_since = cursor.weight_bytes();
    if (index >= RingQueue::kMostStages) RingQueue(index - RingQueue::kMostStages).wait_until_passed();
    queue.publish(cursor.stage_at(kTableOffset + plan.shared.rings + place.offset, passed, landed));
    if (cursor.kind() == kEndStage) return;
  }
}

}  // namespace wd::cuda
