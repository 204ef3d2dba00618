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
  float cos[HeadSize];
  float signed_sin[HeadSize];
  float2 squares[kAttentionWarps];
};

// A thread takes eight values of a head, so the block goes through its heads in a few passes.
template <int HeadSize>
class NewToken {
 public:
  // Reads only what a call may read early. Every thread of the block takes part.
  __device__ __forceinline__ NewToken(const AttentionCall& call, NewTokenBoard<HeadSize>& board, int sequence,
                                      int kv_head, int first_head, int q_heads, bool with_key)
      : call_(call),
        board_(board),
        sequence_(sequence),
        kv_head_(kv_head),
        first_head_(first_head),
        q_heads_(q_heads),
        heads_(q_heads + (with_key ? 2 : 0)) {
    const Attention& attention = call.attention;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int head = head_of(pass);
      const uint16_t* gain = (head < q_heads ? attention.q_gain : attention.k_gain).template row<uint16_t>(0);
      gains_[pass] = load_vector_or_zeros(gain + (attention.norms_all_heads ? column_of(head) : index()),
                                          gain != nullptr && head <= q_heads);
    }
    if (static_cast<int>(threadIdx.x) < attention.rotary_size) {
      const Attention::Turn turn = attention.turn_of(threadIdx.x);
      const int64_t row = call.angle_row(sequence);
      const uint32_t cos = request_real(call.cos.at(row, turn.angle), call.cos.dtype);
      const uint32_t sin = request_real(call.sin.at(row, turn.angle), call.sin.dtype);
      board.cos[threadIdx.x] = decode_real(cos, call.cos.dtype);
      board.signed_sin[threadIdx.x] = turn.sign * decode_real(sin, call.sin.dtype);
    }
    __syncthreads();
  }

  // Fills the board's heads. Stores k and v at `cache_offset` too, unless that is negative.
  __device__ __forceinline__ void prepare(int64_t cache_offset) {
    uint4 octets[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int head = head_of(pass);
      const Rows& rows = head < q_heads_ ? call_.q : head == q_heads_ ? call_.k : call_.v;
      octets[pass] = load_vector_or_zeros(rows.row<uint16_t>(sequence_) + column_of(head), head < heads_);
    }
    const Attention& attention = call_.attention;
    const float2 whole = attention.norms_all_heads && attention.q_gain.data != nullptr ? mean_squares() : float2{};
#pragma unroll 1
    for (int pass = 0; pass * kPassHeads < heads_; ++pass) {
      const int head = head_of(pass);
      const uint4 turned = normed_and_turned(octets[0], gains_[0], head < q_heads_ ? whole.x : whole.y);
      const uint4 result = head <= q_heads_ ? turned : octets[0];
      if (head < heads_) *reinterpret_cast<uint4*>(&board_.heads[head][index()]) = result;
      if (head >= q_heads_ && head < heads_ && cache_offset >= 0) {
        uint8_t* base = head == q_heads_ ? call_.cache.keys : call_.cache.values;
        reinterpret_cast<uint4*>(base + cache_offset)[index() / kOctet] = result;
      }
#pragma unroll
      for (int i = 1; i < kPasses; ++i) octets[i - 1] = octets[i], gains_[i - 1] = gains_[i];
    }
    __syncthreads();
  }

 private:
  static constexpr int kHeadLanes = HeadSize / kOctet;
  static constexpr int kPassHeads = kAttentionThreads / kHeadLanes;
  static constexpr int kPasses = ceil_div(kTileHeads + 2, kPassHeads);
  using Values = float[kOctet];

  static __device__ __forceinline__ int index() { return threadIdx.x % kHeadLanes * kOctet; }
  static __device__ __forceinline__ int head_of(int pass) { return pass * kPassHeads + threadIdx.x / kHeadLanes; }
  __device__ __forceinline__ int column_of(int head) const {
    return (head < q_heads_ ? first_head_ + head : kv_head_) * HeadSize + index();
  }

  static __device__ __forceinline__ void widen(Values& values, const uint4& octet) {
    const uint32_t pairs[] = {octet.x, octet.y, octet.z, octet.w};
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] = i % 2 == 0 ? low_half(pairs[i / 2]) : high_half(pairs[i / 2]);
  }
  static __device__ __forceinline__ float add_squares(float total, const uint4& octet) {
    Values values;
    widen(values, octet);
#pragma unroll
    for (const float value : values) total = fmaf(value, value, total);
    return total;
  }

  // Over all heads of q, and of k.
  __device__ __forceinline__ float2 mean_squares() const {
    const auto warp_squares = [&](const Rows& rows, int heads) {
      float total = 0;
#pragma unroll 2
      for (int i = threadIdx.x; i < heads * kHeadLanes; i += kAttentionThreads) {
        total = add_squares(total, load_vector(rows.row<uint4>(sequence_) + i));
      }
      return warp_sum(total) / static_cast<float>(heads * HeadSize);
    };
    const float2 own{warp_squares(call_.q, call_.attention.heads), warp_squares(call_.k, call_.attention.kv_heads)};
    if (lane_index() == 0) board_.squares[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    float2 total{};
#pragma unroll
    for (const float2& part : board_.squares) total = {total.x + part.x, total.y + part.y};
    return total;
  }

  __device__ __forceinline__ uint4 normed_and_turned(const uint4& octet, const uint4& gain, float whole_mean) const {
    const Attention& attention = call_.attention;
    Values values;
    widen(values, octet);
    if (attention.q_gain.data != nullptr) {
      float squares = add_squares(0, octet);
#pragma unroll
      for (int distance = kHeadLanes / 2; distance > 0; distance /= 2) {
        squares += __shfl_xor_sync(kAllLanes, squares, distance);
      }
      const float factor = rsqrtf((attention.norms_all_heads ? whole_mean : squares / HeadSize) + attention.epsilon);
      Values gains;
      widen(gains, gain);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) values[i] *= factor * gains[i];
    }
    const bool turns = index() < attention.rotary_size;
    const int partner_lane = attention.turn_of(index()).partner / kOctet;
    Values turned;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const float partner =
          __shfl_sync(kAllLanes, attention.rotary_interleaved ? values[i ^ 1] : values[i], partner_lane, kHeadLanes);
      turned[i] = values[i];
      if (turns) turned[i] = fmaf(partner, board_.signed_sin[index() + i], values[i] * board_.cos[index() + i]);
    }
    return {pack_bf16(turned[0], turned[1]), pack_bf16(turned[2], turned[3]), pack_bf16(turned[4], turned[5]),
            pack_bf16(turned[6], turned[7])};
  }

  const AttentionCall& call_;
  NewTokenBoard<HeadSize>& board_;
  int sequence_;
  int kv_head_;
  int first_head_;
  int q_heads_;
  int heads_;
  uint4 gains_[kPasses];
};

}  // namespace wd::cuda
