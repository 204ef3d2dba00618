// A block's heads of the new token: their norms and RoPE, and the cache write.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "format/widen.h"

namespace wd::cuda {

constexpr int kAttentionThreads = kAttentionWarps * kWarpSize;

// In shared memory.
template <int HeadSize>
struct alignas(16) NewTokenBoard {
  // The tile's heads of q, then k, then v. The padding spreads ldmatrix's rows over the banks.
  uint16_t heads[kTileHeads + 2][HeadSize + kOctet];
  float2 angles[HeadSize];  // the cosine, and the signed sine of the partner
  float2 squares[kAttentionWarps];
};

// What a block has of one sequence.
struct HeadTile {
  int sequence;
  int kv_head;
  int first_head;
  int q_heads;
};

// A thread takes eight values of one head. Each becomes factor * (value * own + partner * other), where `own` and
// `other` hold the gains and the angle, and so are ready before the wait.
template <int HeadSize>
class NewToken {
 public:
  // Asks for the gains and angles, which a call may read early.
  __device__ __forceinline__ NewToken(const AttentionCall& call, const HeadTile& tile)
      : call_(call), tile_(tile), is_q_(slot() < tile.q_heads), exists_(slot() < tile.q_heads + 2) {
    static_assert((kTileHeads + 2) * kHeadLanes <= kAttentionThreads);
    const Attention& attention = call.attention;
    turns_ = slot() <= tile.q_heads && index() < attention.rotary_size;
    norms_ = slot() <= tile.q_heads && attention.q_gain.data != nullptr;
    const uint16_t* gain = (is_q_ ? attention.q_gain : attention.k_gain).template row<uint16_t>(0) +
                           (attention.norms_all_heads ? column() : 0);
    gains_ = load_vector_or_zeros(gain + index(), norms_);
    partner_gains_ = load_vector_or_zeros(gain + partner_index(), norms_ && turns_);
    if (static_cast<int>(threadIdx.x) >= attention.rotary_size) return;
    const int64_t row = call.angle_row(tile.sequence);
    cos_ = request_real(call.cos.at(row, attention.turn_of(threadIdx.x).angle), call.cos.dtype);
    sin_ = request_real(call.sin.at(row, attention.turn_of(threadIdx.x).angle), call.cos.dtype);
  }

  // Does all that needs no value. k and v will go to `cache_offset` too, unless that is negative. Every thread of the
  // block takes part.
  __device__ __forceinline__ void aim(NewTokenBoard<HeadSize>& board, int64_t cache_offset) {
    const bool is_k = slot() == tile_.q_heads;
    const uint16_t* head = (is_q_  ? call_.q
                            : is_k ? call_.k
                                   : call_.v)
                               .template row<uint16_t>(tile_.sequence) +
                           column();
    values_ = pinned(head + index());
    partners_ = pinned(head + partner_index());
    const bool stores = exists_ && !is_q_ && cache_offset >= 0;
    stored_ = pinned(stores ? (is_k ? call_.cache.keys : call_.cache.values) + cache_offset + 2 * index() : nullptr);
    if (threadIdx.x < HeadSize) {
      board.angles[threadIdx.x] = {decode_real(cos_, call_.cos.dtype),
                                   call_.attention.turn_of(threadIdx.x).sign * decode_real(sin_, call_.cos.dtype)};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const float2 angle = turns_ ? board.angles[index() + i] : float2{1, 0};
      own_[i] = pinned((norms_ ? value_of(gains_, i) : 1) * angle.x);
      other_[i] = pinned((norms_ ? value_of(paired(partner_gains_), i) : 1) * angle.y);
    }
  }

  // Every thread of the block takes part.
  __device__ __forceinline__ void prepare(NewTokenBoard<HeadSize>& board) const {
    const Attention& attention = call_.attention;
    const uint4 values = load_vector_or_zeros(values_, exists_);
    const uint4 partners = paired(load_vector_or_zeros(partners_, turns_));
    float mean_square = 0;
    if (attention.norms_all_heads) {
      mean_square = mean_square_of_all_heads(board);
    } else {
      mean_square = add_squares(0, values);
#pragma unroll
      for (int distance = kHeadLanes / 2; distance > 0; distance /= 2) {
        mean_square += __shfl_xor_sync(kAllLanes, mean_square, distance);
      }
      mean_square /= HeadSize;
    }
    const float factor = norms_ ? rsqrtf(mean_square + attention.epsilon) : 1;
    const auto turned = [&](int i) {
      return factor * fmaf(value_of(values, i), own_[i], value_of(partners, i) * other_[i]);
    };
    const auto pair = [&](int i) { return pack_bf16(turned(i), turned(i + 1)); };
    const uint4 result = norms_ || turns_ ? uint4{pair(0), pair(2), pair(4), pair(6)} : values;
    if (exists_) *reinterpret_cast<uint4*>(&board.heads[slot()][index()]) = result;
    if (stored_ != nullptr) *reinterpret_cast<uint4*>(stored_) = result;
    __syncthreads();
  }

 private:
  static constexpr int kHeadLanes = HeadSize / kOctet;

  static __device__ __forceinline__ int slot() { return threadIdx.x / kHeadLanes; }
  static __device__ __forceinline__ int index() { return threadIdx.x % kHeadLanes * kOctet; }
  __device__ __forceinline__ int partner_index() const {
    return call_.attention.turn_of(index()).partner / kOctet * kOctet;
  }
  __device__ __forceinline__ int column() const {
    return (is_q_ ? tile_.first_head + slot() : tile_.kv_head) * HeadSize;
  }

  static __device__ __forceinline__ float value_of(const uint4& octet, int i) {
    const uint32_t pair = i < 4 ? (i < 2 ? octet.x : octet.y) : (i < 6 ? octet.z : octet.w);
    return i % 2 == 0 ? low_half(pair) : high_half(pair);
  }
  static __device__ __forceinline__ float add_squares(float total, const uint4& octet) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) total = fmaf(value_of(octet, i), value_of(octet, i), total);
    return total;
  }

  // Puts the partners' octet in the order of the values.
  __device__ __forceinline__ uint4 paired(const uint4& octet) const {
    const uint32_t order = call_.attention.rotary_interleaved ? 0x1032 : 0x3210;
    const auto pair = [&](uint32_t word) { return permute_bytes(word, 0, order); };
    return {pair(octet.x), pair(octet.y), pair(octet.z), pair(octet.w)};
  }

  // Of q or of k, whichever the thread has.
  __device__ __forceinline__ float mean_square_of_all_heads(NewTokenBoard<HeadSize>& board) const {
    const Attention& attention = call_.attention;
    float2 own{};
#pragma unroll 1
    for (int i = threadIdx.x; i < attention.heads * kHeadLanes; i += kAttentionThreads) {
      const uint4 q = load_vector(call_.q.row<uint4>(tile_.sequence) + i);
      const uint4 k = load_vector_or_zeros(call_.k.row<uint4>(tile_.sequence) + i, i < attention.kv_heads * kHeadLanes);
      own = {add_squares(own.x, q), add_squares(own.y, k)};
    }
    own = {warp_sum(own.x), warp_sum(own.y)};
    if (lane_index() == 0) board.squares[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    float total = 0;
#pragma unroll
    for (const float2& part : board.squares) total += is_q_ ? part.x : part.y;
    return __fdividef(total, static_cast<float>((is_q_ ? attention.heads : attention.kv_heads) * HeadSize));
  }

  const AttentionCall& call_;
  const HeadTile& tile_;
  bool is_q_;
  bool exists_;
  bool turns_;
  bool norms_;
  uint4 gains_;
  uint4 partner_gains_;
  uint32_t cos_ = 0;
  uint32_t sin_ = 0;
  const uint16_t* values_;
  const uint16_t* partners_;
  uint8_t* stored_;
  float own_[kOctet];
  float other_[kOctet];
};

}  // namespace wd::cuda
