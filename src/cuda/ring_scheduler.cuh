// The warp that cuts a block's share of the step into stages, and finds each a place in the ring.
//
// The down weights depend only on the ids, so they follow the gate/up weights with no pause. Memory is then kept busy
// by a ring's worth of them while the grid meets.
#pragma once

#include "cuda/ring_queue.cuh"

namespace wd::cuda {

// Walks over a block's stages. Strips are ordered by band, then by group, so each block has its share of popular
// experts.
template <int Bits>
class StageCursor {
 public:
  __device__ StageCursor(const RingPlan& plan, const RingTable& table) : plan_(plan), table_(table) {
    kind_ = plan.launch == RingLaunch::kDown ? kDownStage : kGateUpStage;
    find_share();
  }

  __device__ StageKind kind() const { return kind_; }
  __device__ int bytes() const { return layout_.bytes; }

  __device__ Stage stage_at(uint32_t offset) const {
    return {{group_, (band_first_ + strip_) * phase().strip_rows, uint8_t(strips_), uint8_t(team_), kind_},
            {offset, offset + layout_.note_tables, offset + layout_.inputs, uint16_t(unit_), uint8_t(units_), last()}};
  }

  // Moves on to the next phase if this one is done, and sizes the stage.
  __device__ __forceinline__ void settle() {
    if (left_ == 0 && kind_ == kGateUpStage) {
      kind_ = plan_.launch == RingLaunch::kWhole ? kDownStage : kPrefetchStage;
      find_share();
    }
    if (left_ == 0 || (kind_ == kPrefetchStage && prefetched_ >= plan_.prefetch_bytes)) {
      kind_ = kEndStage;
      layout_ = {};
      return;
    }
    if (unit_ == 0) {
      group_ = table_.group(group_index_);
      strips_ = min(band_width() - strip_, left_);
      units_ = phase().stage_units[strips_ - 1][32 - __clz(group_.size() - 1)];
    }
    units_ = min(units_, phase().units - unit_);
    layout_ = phase().lay_out(Bits, strips_, units_, group_.size(), last());
  }

  __device__ __forceinline__ void advance() {
    if (kind_ == kPrefetchStage) prefetched_ += layout_.note_tables;
    unit_ += units_;
    if (unit_ == phase().units) {
      left_ -= strips_;
      team_ = (team_ + strips_) % kTeams;
      unit_ = strip_ = 0;
      if (++group_index_ == groups_) group_index_ = 0, band_first_ += phase().band_strips;
    }
  }

 private:
  __device__ const RingPhase& phase() const { return plan_.phases[kind_ != kGateUpStage]; }
  __device__ bool last() const { return unit_ + units_ == phase().units; }
  __device__ int band_width() const { return min(phase().band_strips, phase().strips - band_first_); }

  __device__ __forceinline__ void find_share() {
    if (phase().owned) {
      band_first_ = blockIdx.x * phase().band_strips;
      group_index_ = strip_ = 0;
      left_ = groups_ * max(band_width(), 0);
      return;
    }
    const int each = plan_.blocks.divide(groups_ * phase().strips);
    const int left_over = groups_ * phase().strips - each * plan_.blocks.divisor;
    left_ = each + (int(blockIdx.x) < left_over);
    if (left_ == 0) return;
    const uint32_t first = blockIdx.x * each + min(int(blockIdx.x), left_over);
    band_first_ = first / uint32_t(groups_ * phase().band_strips) * phase().band_strips;
    const uint32_t place = first - band_first_ * groups_;
    group_index_ = place / uint32_t(band_width());
    strip_ = place - group_index_ * band_width();
  }

  const RingPlan& plan_;
  const RingTable& table_;
  const int groups_ = table_.groups();
  StageKind kind_;
  int left_ = 0;  // strips
  int band_first_ = 0;
  int group_index_ = 0;
  int strip_ = 0;  // in the band
  int unit_ = 0;
  int team_ = 0;
  int prefetched_ = 0;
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
  RingQueue newest;
  RingQueue oldest;
  RingPlace place{};
  uint32_t slot_position = 0;  // lane s has slot s's
  const auto is_crowded = [&] {
    const uint32_t stages = newest.index() - oldest.index();
    const uint32_t start = __shfl_sync(kAllLanes, slot_position, oldest.index());
    return stages == RingQueue::kMostStages || (stages > 0 && place.end() - start > ring_bytes);
  };
  for (StageCursor<Bits> cursor(plan, table);; cursor.advance()) {
    cursor.settle();
    place = place.next(cursor.bytes(), ring_bytes);
    for (; is_crowded(); oldest.skip()) oldest.wait_until_passed();
    if (uint32_t(lane_index()) == newest.index() % kRingSlots) slot_position = place.position;
    newest.publish(cursor.stage_at(kTableOffset + plan.shared.rings + place.offset));
    if (newest.index() == 1) TRACE(2);
    if (cursor.kind() == kEndStage) return;
  }
}

}  // namespace wd::cuda
