// Packed BF16's exceptions in the tile kernels. A load from memory would wait behind every weight on its way, so a warp
// holds its tile's entries in registers, and takes their inputs from those that the stage has just multiplied.
#pragma once

#include "cuda/experts/tile/stage.cuh"

namespace wd::cuda {

// Other formats have none.
template <class Codec>
class TileExceptions {
 public:
  __device__ TileExceptions(const Matrix& /*low*/, const Matrix& /*high*/) {}
  __device__ void prefetch(const Tile& /*tile*/) const {}
  __device__ void request(const Tile& /*tile*/) {}
  __device__ void receive() {}
  __device__ void add_to(float (& /*sums*/)[4], const StageInputs<Codec>& /*inputs*/, int /*column*/) const {}
};

// Lanes 0 and 1 of quad q serve row q of the low half, and lanes 2 and 3 that of the high half.
template <class Codec>
  requires(Codec::kExceptions)
class TileExceptions<Codec> {
 public:
  __device__ TileExceptions(const Matrix& low, const Matrix& high) : low_(low), high_(high) {}

  __device__ __forceinline__ void prefetch(const Tile& tile) const { prefetch_line(word_of(tile)); }
  __device__ __forceinline__ void request(const Tile& tile) { word_ = load_global(word_of(tile)); }

  // Only a tile with a listed row waits for memory here.
  __device__ __forceinline__ void receive() {
    const ExceptionRecord mine = record();
    held_ = {{kNone, kNone, kNone}};
    if (mine.listed() == 0) held_.entries[0] = in_shard(word_);
    if (__any_sync(kAllLanes, mine.listed() != 0)) fetch(held_, mine, 0);
  }

  // The sums are those of the stage that starts at `column`, in the mma's layout and with their scales.
  __device__ __forceinline__ void add_to(float (&sums)[4], const StageInputs<Codec>& inputs, int column) const {
    Entries entries = held_;
    const bool has_more = lane_index() % 2 == 0 && ExceptionRecord{word_, 0}.listed() > kRowEntries;
#pragma unroll 1
    for (uint32_t done = kRowEntries;; done += kRowEntries) {
      add_entries(sums, inputs, entries, column);
      if (!__any_sync(kAllLanes, has_more && word_ >> 16 > done)) return;
      entries = {{kNone, kNone, kNone}};
      fetch(entries, record(), done);
    }
  }

 private:
  using Shape = StageShape<Codec>;
  static constexpr int kLaneEntries = 3;
  static constexpr uint32_t kRowEntries = 2 * kLaneEntries;
  static constexpr uint32_t kNone = 0xffff0000U;  // a zero in a column that no row has

  struct Entries {
    uint32_t entries[kLaneEntries];
  };

  template <class T>
  static __device__ T of_my_half(T low, T high) {
    return lane_index() % 4 < 2 ? low : high;
  }

  // Rows outside the matrix take the nearest record: their sums are never stored.
  __device__ __forceinline__ const uint32_t* word_of(const Tile& tile) const {
    const int row = min(of_my_half(tile.first_rows[0], tile.first_rows[1]) + lane_index() / 4, low_.rows - 1);
    const uint8_t* address =
        of_my_half(low_.exceptions.records.at(tile.expert, row), high_.exceptions.records.at(tile.expert, row));
    return reinterpret_cast<const uint32_t*>(address) + lane_index() % 2;
  }

  __device__ __forceinline__ ExceptionRecord record() const {
    return {__shfl_sync(kAllLanes, word_, 0, 2), __shfl_sync(kAllLanes, word_, 1, 2)};
  }

  __device__ __forceinline__ uint32_t in_shard(uint32_t entry) const {
    const uint32_t moved = entry - (low_.exceptions.first_column << 16);
    return entry != 0 && moved >> 16 < low_.exceptions.columns ? moved : kNone;
  }

  // Takes the lane's share of a listed row's entries from number `first` on.
  __device__ __forceinline__ void fetch(Entries& into, ExceptionRecord record, uint32_t first) const {
    const uint32_t* list = of_my_half(low_.exceptions.list, high_.exceptions.list);
    const uint32_t count = record.listed_within(of_my_half(low_.exceptions.list_size, high_.exceptions.list_size));
    const uint32_t index = first + lane_index() % 2 * kLaneEntries;
    uint32_t loaded[kLaneEntries] = {};
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      if (index + i < count) loaded[i] = load_global(list + record.second + index + i);
    }
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) {
      if (index + i < count) into.entries[i] = in_shard(loaded[i]);
    }
    __syncwarp();
  }

  // The warp takes one entry at a time, and each row's by rising column.
  static __device__ __forceinline__ void add_entries(float (&sums)[4], const StageInputs<Codec>& inputs,
                                                     const Entries& mine, int column) {
    uint32_t pending = 0;
#pragma unroll
    for (int i = 0; i < kLaneEntries; ++i) pending |= ((mine.entries[i] >> 16) - column < Shape::kColumns) << i;
#pragma unroll 1
    while (const uint32_t lanes = __ballot_sync(kAllLanes, pending != 0)) {
      const int owner = __ffs(lanes) - 1;
      const uint32_t next =
          (pending & 1) != 0 ? mine.entries[0] : ((pending & 2) != 0 ? mine.entries[1] : mine.entries[2]);
      const uint32_t entry = __shfl_sync(kAllLanes, next, owner);
      if (lane_index() == owner) pending &= pending - 1;
      const uint32_t place = (entry >> 16) - column;
      const uint32_t word = input_word(inputs, place);
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const uint32_t both = __shfl_sync(kAllLanes, word, (lane_index() % 4 * 2 + pair) * 4 + place / 8 % 4);
        const float x = place % 2 == 0 ? low_half(both) : high_half(both);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float& sum = sums[2 * half + pair];
          if (lane_index() / 4 * 2 + half == owner / 2 && entry != kNone) sum = fmaf(low_half(entry), x, sum);
        }
      }
    }
  }

  // The word that holds a column, in the lanes that have its octet. Registers cannot be indexed, so it is selected.
  static __device__ __forceinline__ uint32_t input_word(const StageInputs<Codec>& inputs, uint32_t place) {
    uint32_t word = 0;
#pragma unroll
    for (int step = 0; step < Shape::kSteps; ++step) {
      const uint4& octet = inputs.octets[step];
      const uint32_t low = (place & 2) != 0 ? octet.y : octet.x;
      const uint32_t high = (place & 2) != 0 ? octet.w : octet.z;
      if (place / kStepColumns == step) word = (place & 4) != 0 ? high : low;
    }
    return word;
  }

  const Matrix& low_;
  const Matrix& high_;
  uint32_t word_ = 0;  // of the row's record
  Entries held_{};
};

}  // namespace wd::cuda
