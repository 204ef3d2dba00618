// One warp's keys. It takes 16 at a time, which it copies to its own buffers with no barrier. The heads are the columns
// of both multiplications: scores = k q^T, and sums += v^T weights.
#pragma once

#include "cuda/attention/new_token.cuh"

namespace wd::cuda {

constexpr int kWarpKeyBytes = 8 << 10;

template <int HeadSize>
class WarpKeys {
 public:
  // The block has keys [first, end) of the sequence, whose new token is `newest`.
  __device__ __forceinline__ WarpKeys(const Cache& cache, const HeadTile& tile, uint8_t* buffers, int first, int end,
                                      int newest)
      : cache_(cache), tile_(tile), buffers_(buffers), first_(first), end_(end), newest_(newest) {
#pragma unroll 1
    for (int slot = 0; slot < kDepth; ++slot) copy(slot, first_ + slot * kRoundKeys);
  }

  // Leaves each head's partial result over the buffers.
  __device__ __forceinline__ void attend(const NewTokenBoard<HeadSize>& board, float scale) {
    const uint16_t* own_q = &board.heads[min(lane_index() % kTileHeads, tile_.q_heads - 1)][lane_index() / 8 * kOctet];
    int slot = 0;
#pragma unroll 1
    for (int key = first_; key < end_; key += kRoundKeys) {
      wait_for_copies<kDepth - 1>();
      __syncwarp();
      if (key <= newest_ && newest_ < key + kStepKeys) insert_new_token(board, slot, newest_ - key);
      float scores[4];
      multiply_keys(scores, __cvta_generic_to_shared(own_q), address_of(slot));
      weigh(scores, scale, end_ - key);
      multiply_values(scores, address_of(slot) + kHalfBytes);
      __syncwarp();
      copy(slot, key + kDepth * kRoundKeys);
      slot = (slot + 1) % kDepth;
    }
    store();
  }

 private:
  static constexpr int kRowBytes = HeadSize * 2;
  static constexpr int kRowVectors = kRowBytes / 16;
  static constexpr int kHalfBytes = kStepKeys * kRowBytes;  // a step's keys, which its values follow
  static constexpr int kDepth = kWarpKeyBytes / (2 * kHalfBytes);
  static_assert(kTileHeads * partial_floats(HeadSize) * sizeof(float) <= kWarpKeyBytes);

  // Vectors are shuffled within a row, so that the same one of eight rows falls in different banks. The exclusive or
  // also keeps ptxas from the illegal copy that StageSource::copy describes.
  static __device__ __forceinline__ uint32_t place(uint32_t half, int row, int vector) {
    return (half + row * kRowBytes) ^ (vector ^ row % 8) * 16;
  }
  __device__ __forceinline__ uint32_t address_of(int slot) const {
    return __cvta_generic_to_shared(buffers_) + slot * 2 * kHalfBytes;
  }

  // Slots past the end, which may hold anything, become zeros. So does the new token's, which another warp may write.
  __device__ __forceinline__ void copy(int slot, int first_key) {
    if (first_key < end_) {
      const int key = first_key + lane_index() % kStepKeys;
      int64_t own = key < end_ ? cache_.offset_of(tile_.sequence, key) : -1;
      lacks_page_ |= key < end_ && own < 0;
      if (key == newest_) own = -1;
      const uint64_t policy = evict_first_policy();
      const int vector = lane_index() % kRowVectors;
      const int64_t within = tile_.kv_head * cache_.head_stride + vector * 16;
#pragma unroll 2
      for (int row = lane_index() / kRowVectors, i = 0; i < kRowVectors / 2; ++i, row += kWarpSize / kRowVectors) {
        const int64_t offset = __shfl_sync(kAllLanes, own, row);
        const uint32_t to = place(address_of(slot), row, vector);
        copy_16_async(to, cache_.keys + within + offset, offset >= 0, policy);
        copy_16_async(to + kHalfBytes, cache_.values + within + offset, offset >= 0, policy);
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void insert_new_token(const NewTokenBoard<HeadSize>& board, int slot, int row) const {
    const int half = lane_index() / kRowVectors;
    const int vector = lane_index() % kRowVectors;
    if (half < 2) {
      *reinterpret_cast<uint4*>(buffers_ + place((2 * slot + half) * kHalfBytes, row, vector)) =
          reinterpret_cast<const uint4*>(board.heads[tile_.q_heads + half])[vector];
    }
    __syncwarp();
  }

  // Quad q gets keys q and q + 8, and its lane t heads 2t and 2t + 1. Two sums halve the chain of mma instructions.
  static __device__ __forceinline__ void multiply_keys(float (&scores)[4], uint32_t own_q, uint32_t keys) {
    const uint32_t first = place(keys, lane_index() % kStepKeys, lane_index() / 16);
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < HeadSize / 32; ++i) {
      uint32_t q[4];
      load_matrices(q, own_q + 64 * i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t k[4];
        load_matrices(k, first ^ (64 * i + 32 * half));
        mma(sums[half], k[0], k[1], k[2], k[3], q[2 * half], q[2 * half + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = sums[0][i] + sums[1][i];
  }

  // Turns scores into weights under the new peaks, and shrinks what came before to match.
  __device__ __forceinline__ void weigh(float (&scores)[4], float scale, int keys) {
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = i / 2 * 8 + lane_index() / 4 < keys ? scores[i] * scale : -INFINITY;
    float peaks[2] = {fmaxf(peaks_[0], fmaxf(scores[0], scores[2])), fmaxf(peaks_[1], fmaxf(scores[1], scores[3]))};
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2) {
      for (float& peak : peaks) peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, distance));
    }
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      const float shrink = power_of_two(peaks_[head] - peaks[head]);
      peaks_[head] = peaks[head];
      scores[head] = power_of_two(scores[head] - peaks[head]);
      scores[2 + head] = power_of_two(scores[2 + head] - peaks[head]);
      masses_[head] = fmaf(masses_[head], shrink, scores[head] + scores[2 + head]);
#pragma unroll
      for (int i = 0; i < HeadSize / 8; ++i) sums_[i / 2][i % 2 * 2 + head] *= shrink;
    }
  }

  __device__ __forceinline__ void multiply_values(const float (&weights)[4], uint32_t values) {
    const uint32_t early = transposed(pack_bf16(weights[0], weights[1]));
    const uint32_t late = transposed(pack_bf16(weights[2], weights[3]));
    const uint32_t first = place(values, lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2);
#pragma unroll
    for (int i = 0; i < HeadSize / 16; ++i) {
      uint32_t v[4];
      load_transposed_matrices(v, first ^ 32 * i);
      mma(sums_[i], v[0], v[1], v[2], v[3], early, late);
    }
  }

  __device__ __forceinline__ void store() {
    const bool spoilt = __any_sync(kAllLanes, lacks_page_);
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2) {
      for (float& mass : masses_) mass += __shfl_xor_sync(kAllLanes, mass, distance);
    }
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float* result = reinterpret_cast<float*>(buffers_) + (lane_index() % 4 * 2 + head) * partial_floats(HeadSize);
#pragma unroll
      for (int i = 0; i < HeadSize / 8; ++i) result[8 * i + lane_index() / 4] = sums_[i / 2][i % 2 * 2 + head];
      if (lane_index() < 4)
        *reinterpret_cast<float2*>(result + HeadSize) = {peaks_[head], spoilt ? NAN : masses_[head]};
    }
  }

  const Cache& cache_;
  const HeadTile& tile_;
  uint8_t* buffers_;
  int first_;
  int end_;
  int newest_;
  bool lacks_page_ = false;
  float sums_[HeadSize / 16][4] = {};
  float peaks_[2] = {kNoScore, kNoScore};
  float masses_[2] = {};
};

}  // namespace wd::cuda
