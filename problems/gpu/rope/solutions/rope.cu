// Queries and keys in one launch. Eight threads rotate a head, each with 16 bytes from both of its halves. The heads
// are asked for along with the position, so their latency overlaps the two dependent reads that lead to the angles.
// Inputs of about L2's size or less are read with an evict-first hint.
#include <cuda_bf16.h>
#include <warpforge.h>

namespace {

constexpr int kQueryHeads = 32;
constexpr int kKeyHeads = 8;
constexpr int kHalfPacks = 8;  // of 8 values, in half a head
constexpr int kHeadsInBlock = 8;
constexpr int kQueryBlocks = kQueryHeads / kHeadsInBlock;
constexpr int kBlocksPerToken = (kQueryHeads + kKeyHeads) / kHeadsInBlock;
constexpr int kTokensInBlock = 2;        // tune: 1 2 4 8
constexpr int kMostHintedTokens = 6000;  // tune: 0 1000 6000 1000000
constexpr int kTokenThreads = kHeadsInBlock * kHalfPacks;

union Pack {
  uint4 bits;
  __nv_bfloat162_raw pairs[4];
};

union Angles {
  float4 quads[2];
  float2 pairs[4];
};

template <bool kEvictFirst>
__device__ Pack load(const uint4* from) {
  return {kEvictFirst ? __ldcs(from) : __ldg(from)};
}

// The second bound frees the assembler to issue every load first, where it would rather save registers.
template <bool kEvictFirst>
__global__ void __launch_bounds__(kTokenThreads* kTokensInBlock, 1)
    rope(const uint4* q, const uint4* k, const int64_t* positions, const float4* cos_sin, int64_t tokens, uint4* q_out,
         uint4* k_out) {
  const int64_t token = blockIdx.x / kBlocksPerToken * kTokensInBlock + threadIdx.y;
  if (token >= tokens) return;
  const int part = blockIdx.x % kBlocksPerToken, pack = threadIdx.x % kHalfPacks;
  const bool is_query = part < kQueryBlocks;
  const int64_t first_head = is_query ? token * kQueryHeads + part * kHeadsInBlock : token * kKeyHeads;
  const int64_t at = (first_head + threadIdx.x / kHalfPacks) * 2 * kHalfPacks + pack;
  const uint4* from = (is_query ? q : k) + at;
  const Pack low = load<kEvictFirst>(from), high = load<kEvictFirst>(from + kHalfPacks);
  const int64_t position = positions[token];
  const float4* row = cos_sin + position * 32 + 2 * pack;
  const Angles cosines = {{__ldg(row), __ldg(row + 1)}}, sines = {{__ldg(row + 16), __ldg(row + 17)}};
  Pack new_low, new_high;
  for (int i = 0; i < 4; ++i) {
    const float2 a = __bfloat1622float2(low.pairs[i]), b = __bfloat1622float2(high.pairs[i]);
    const float2 c = cosines.pairs[i], s = sines.pairs[i];
    new_low.pairs[i] = __floats2bfloat162_rn(a.x * c.x - b.x * s.x, a.y * c.y - b.y * s.y);
    new_high.pairs[i] = __floats2bfloat162_rn(b.x * c.x + a.x * s.x, b.y * c.y + a.y * s.y);
  }
  uint4* to = (is_query ? q_out : k_out) + at;
  to[0] = new_low.bits;
  to[kHalfPacks] = new_high.bits;
}

}  // namespace

extern "C" void run(const wf_call* call) {
  const wf_tensor *in = call->inputs, *out = call->outputs;
  const int64_t tokens = in[0].shape[0];
  if (tokens == 0) return;
  const unsigned blocks = (tokens + kTokensInBlock - 1) / kTokensInBlock * kBlocksPerToken;
  const auto kernel = tokens <= kMostHintedTokens ? rope<true> : rope<false>;
  kernel<<<blocks, dim3(kTokenThreads, kTokensInBlock), 0, (cudaStream_t)call->stream>>>(
      (const uint4*)in[0].data, (const uint4*)in[1].data, (const int64_t*)in[2].data, (const float4*)in[3].data, tokens,
      (uint4*)out[0].data, (uint4*)out[1].data);
}
