// One warp's keys. It takes 16 at a time, which it copies to its own buffers with no barrier. The heads are the rows of
// both multiplications: scores = q k^T, and sums += weights v.
#pragma once

#include "cuda/attention/new_token.cuh"

namespace wd::cuda {

constexpr int kWarpKeyBytes = 16 << 10;

// A warp's result, over its buffers. Each head's sums are followed by its peak and its mass.
template <int HeadSize>
using WarpResult = float[kTileHeads][HeadSize + 8];

template <int HeadSize>
class WarpKeys {
 public:
  // The block has keys [first, end) of the sequence, whose new token is `newest`.
  __device__ __forceinline__ WarpKeys(const Cache& cache, uint8_t* buffers, int sequence, int kv_head, int first,
                                      int end, int newest)
      : cache_(cache),
        buffers_(buffers),
        sequence_(sequence),
        head_offset_(kv_head * cache.head_stride),
        first_(first + warp_index() * kStepKeys),
        end_(end),
        newest_(newest) {
#pragma unroll 1
    for (int slot = 0; slot < kDepth; ++slot) copy(slot, first_ + slot * kRoundKeys);
  }

  __device__ __forceinline__ void attend(const NewTokenBoard<HeadSize>& board, int q_heads, float scale) {
    uint32_t q[HeadSize / 16][4];
    const uint16_t* own_row = &board.heads[min(lane_index() % kTileHeads, q_heads - 1)][lane_index() / 16 * kOctet];
#pragma unroll
    for (int i = 0; i < HeadSize / 16; ++i) load_matrices(q[i], __cvta_generic_to_shared(own_row + 16 * i));
    int slot = 0;
#pragma unroll 1
    for (int key = first_; key < end_; key += kRoundKeys) {
      wait_for_copies<kDepth - 1>();
      __syncwarp();
      if (key <= newest_ && newest_ < key + kStepKeys) insert_new_token(board, q_heads, slot, newest_ - key);
      float scores[2][4] = {};
      multiply_keys(scores, q, address_of(slot));
      weigh(scores, scale, end_ - key);
      multiply_values(scores, address_of(slot) + kHalfBytes);
      __syncwarp();
      copy(slot, key + kDepth * kRoundKeys);
      slot = (slot + 1) % kDepth;
    }
    store(q_heads);
  }

 private:
  static constexpr int kRowBytes = HeadSize * 2;
  static constexpr int kRowVectors = kRowBytes / 16;
  static constexpr int kHalfBytes = kStepKeys * kRowBytes;  // a step's keys, which its values follow
  static constexpr int kDepth = kWarpKeyBytes / (2 * kHalfBytes);
  static constexpr int kRoundKeys = kAttentionWarps * kStepKeys;
  static_assert(sizeof(WarpResult<HeadSize>) <= kWarpKeyBytes);

  // Vectors are shuffled within a row, so that the same one of eight rows falls in different banks.
  static __device__ __forceinline__ uint32_t place(int row, int vector) {
    return row * kRowBytes + (vector ^ row % 8) * 16;
  }
  __device__ __forceinline__ uint32_t address_of(int slot) const {
    return __cvta_generic_to_shared(buffers_) + slot * 2 * kHalfBytes;
  }

  // Slots past the end, which may hold anything, become zeros. So does the new token's, which another warp may write.
  __device__ __forceinline__ void copy(int slot, int first_key) {
    if (first_key < end_) {
      const int key = first_key + lane_index() % kStepKeys;
      int64_t own = key < end_ ? cache_.offset_of(sequence_, key) : -1;
      lacks_page_ |= key < end_ && own < 0;
      if (key == newest_) own = -1;
      const uint64_t policy = evict_first_policy();
      const int vector = lane_index() % kRowVectors;
      const int64_t within = head_offset_ + vector * 16;
#pragma unroll
      for (int first_row = 0; first_row < kStepKeys; first_row += kWarpSize / kRowVectors) {
        const int row = first_row + lane_index() / kRowVectors;
        const int64_t offset = __shfl_sync(kAllLanes, own, row);
        // An exclusive or, for the reason that StageSource::copy gives.
        const uint32_t to = (address_of(slot) + row * kRowBytes) ^ place(row, vector) % kRowBytes;
        copy_16_async(to, cache_.keys + within + offset, offset >= 0, policy);
        copy_16_async(to + kHalfBytes, cache_.values + within + offset, offset >= 0, policy);
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void insert_new_token(const NewTokenBoard<HeadSize>& board, int q_heads, int slot,
                                                   int row) const {
    const int half = lane_index() / kRowVectors;
    const int vector = lane_index() % kRowVectors;
    if (half < 2) {
      *reinterpret_cast<uint4*>(buffers_ + (2 * slot + half) * kHalfBytes + place(row, vector)) =
          reinterpret_cast<const uint4*>(board.heads[q_heads + half])[vector];
    }
    __syncwarp();
  }

  // Quad q gets heads q and q + 8, and its lane t keys 2t and 2t + 1 of each eight.
  static __device__ __forceinline__ void multiply_keys(float (&scores)[2][4], const uint32_t (&q)[HeadSize / 16][4],
                                                       uint32_t keys) {
    const int row = lane_index() % 8 + lane_index() / 16 * 8;
#pragma unroll
    for (int i = 0; i < HeadSize / 16; ++i) {
      uint32_t k[4];
      load_matrices(k, keys + place(row, 2 * i + lane_index() / 8 % 2));
      mma(scores[0], q[i][0], q[i][1], q[i][2], q[i][3], k[0], k[1]);
      mma(scores[1], q[i][0], q[i][1], q[i][2], q[i][3], k[2], k[3]);
    }
  }

  // Turns scores into weights under the new peaks, and shrinks what came before to match.
  __device__ __forceinline__ void weigh(float (&scores)[2][4], float scale, int keys) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = peaks_[half];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = i / 2 * 8 + lane_index() % 4 * 2 + i % 2 < keys ? score * scale : -INFINITY;
        peak = fmaxf(peak, score);
      }
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 2));
      const float shrink = power_of_two(peaks_[half] - peak);
      peaks_[half] = peak;
      masses_[half] *= shrink;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        masses_[half] += score = power_of_two(score - peak);
      }
#pragma unroll
      for (int i = 0; i < HeadSize / 4; ++i) sums_[i / 2][2 * half + i % 2] *= shrink;
    }
  }

  __device__ __forceinline__ void multiply_values(const float (&weights)[2][4], uint32_t values) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = pack_bf16(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
#pragma unroll
    for (int i = 0; i < HeadSize / 16; ++i) {
      uint32_t v[4];
      load_transposed_matrices(v, values + place(lane_index() % kStepKeys, 2 * i + lane_index() / 16));
      mma(sums_[2 * i], pairs[0], pairs[1], pairs[2], pairs[3], v[0], v[1]);
      mma(sums_[2 * i + 1], pairs[0], pairs[1], pairs[2], pairs[3], v[2], v[3]);
    }
  }

  __device__ __forceinline__ void store(int q_heads) const {
    auto& result = *reinterpret_cast<WarpResult<HeadSize>*>(buffers_);
    const bool spoilt = __any_sync(kAllLanes, lacks_page_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float mass = masses_[half] + __shfl_xor_sync(kAllLanes, masses_[half], 1);
      mass += __shfl_xor_sync(kAllLanes, mass, 2);
      const int head = lane_index() / 4 + 8 * half;
      if (head >= q_heads) continue;
      auto* pairs = reinterpret_cast<float2*>(result[head]);
#pragma unroll
      for (int i = 0; i < HeadSize / 8; ++i)
        pairs[4 * i + lane_index() % 4] = {sums_[i][2 * half], sums_[i][2 * half + 1]};
      if (lane_index() % 4 == 0) pairs[HeadSize / 2] = {peaks_[half], spoilt ? NAN : mass};
    }
  }

  const Cache& cache_;
  uint8_t* buffers_;
  int sequence_;
  int64_t head_offset_;
  int first_;
  int end_;
  int newest_;
  bool lacks_page_ = false;
  float sums_[HeadSize / 8][4] = {};
  float peaks_[2] = {kNoScore, kNoScore};
  float masses_[2] = {};
};

}  // namespace wd::cuda
