// Prefill where most queries see no key, so that nearly all the output is zeros. One kernel has two kinds of block.
// Every query that sees a key has a last key of its own, so the first blocks are numbered by key: they attend, a warp
// to a head, and read their pages without waiting for the offsets. The others write zeros over the remaining rows.
// Queries do not share their keys' loads, so calls with more than a few keys go to paged_prefill's kernel.
#include <cuda_runtime.h>
#include <warpforge.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "packed_heads.cuh"

namespace {

constexpr uint32_t kAllLanes = ~0U;
constexpr int kHeads = 32;
constexpr int kKeyHeads = 8;
constexpr int kRowPieces = 512;  // a token's output, in 16 bytes
constexpr int kRows = 2;         // tokens that a block clears
constexpr int kStep = 8;         // keys in flight
constexpr int kFewKeys = 128;    // in a call, since one sequence may have them all

struct Problem {
  const uint2 *q, *k, *v;
  const int *q_starts, *kv_starts, *pages;
  void* output;
  float* lse;
  float scale;  // to base 2
  int batch, total_q, total_kv;
};

struct Sequence {
  int q_start, q_end, kv_start, kv_end;
};

// Empty past the last one.
__device__ Sequence sequence_at(const Problem& p, int index) {
  if (p.batch == 1) return index == 0 ? Sequence{0, p.total_q, 0, p.total_kv} : Sequence{};
  const int begin = min(index, p.batch), end = min(index + 1, p.batch);
  return {__ldg(p.q_starts + begin), __ldg(p.q_starts + end), __ldg(p.kv_starts + begin), __ldg(p.kv_starts + end)};
}

__device__ float4 widen(uint2 x) {
  return {__uint_as_float(x.x << 16), __uint_as_float(x.x & 0xFFFF0000), __uint_as_float(x.y << 16),
          __uint_as_float(x.y & 0xFFFF0000)};
}

__device__ void multiply(float (&d)[4], uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

__device__ uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One head of the query whose last key this is, if there is one. A lane holds four dimensions.
__device__ void attend(const Problem& p, int last_key, int head) {
  const int lane = threadIdx.x % 32;
  const auto look_up = [&](int key) { return __ldg(p.pages + max(key - lane % kStep, 0)); };
  int pages = look_up(last_key);
  int token = -1, first_key = 0;
#pragma unroll 1
  for (int first = 0; first < p.batch; first += 32) {
    const Sequence s = sequence_at(p, first + lane);
    const int its_token = s.q_end - (s.kv_end - last_key);
    if (s.kv_start <= last_key && last_key < s.kv_end && its_token >= s.q_start)
      token = its_token, first_key = s.kv_start;
  }
  token = __reduce_max_sync(kAllLanes, token);
  first_key = __reduce_max_sync(kAllLanes, first_key);
  if (token < 0) return;

  const int64_t row = int64_t{token} * kHeads + head;
  uint4 q[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) q[j] = __ldg(reinterpret_cast<const uint4*>(p.q + row * 32) + 4 * j + lane % 4);
  float4 o = {};
  float top = -INFINITY, total = 0;
#pragma unroll 1
  for (int key = last_key; key >= first_key; key -= kStep) {
    const auto head_of = [&](const uint2* cache, int back) {
      const int64_t page = __shfl_sync(kAllLanes, pages, min(back, key - first_key));
      return cache + (page * kKeyHeads + head / 4) * 32;
    };
    const uint4* own_key = reinterpret_cast<const uint4*>(head_of(p.k, lane / 4));
    uint4 k[4];
    uint2 v[kStep];
#pragma unroll
    for (int j = 0; j < 4; ++j) k[j] = __ldg(own_key + 4 * j + lane % 4);
#pragma unroll
    for (int i = 0; i < kStep; ++i) v[i] = __ldg(head_of(p.v, i) + lane);
    if (key - kStep >= first_key) pages = look_up(key - kStep);
    // Every row of the product is this query, so each four lanes hold all eight scores.
    float upper[4] = {}, lower[4] = {}, s[2];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      multiply(upper, q[j], k[j].x, k[j].z);
      multiply(lower, q[j], k[j].y, k[j].w);
    }
#pragma unroll
    for (int j = 0; j < 2; ++j)
      s[j] = key - lane % 4 * 2 - j >= first_key ? (upper[j] + lower[2 + j]) * p.scale : -INFINITY;
    float scores[kStep], high = top;
#pragma unroll
    for (int i = 0; i < kStep; ++i) high = fmaxf(high, scores[i] = __shfl_sync(kAllLanes, s[i % 2], i / 2));
    const float shrink = fast_exp2(top - high);
    top = high;
    total *= shrink;
    o = {o.x * shrink, o.y * shrink, o.z * shrink, o.w * shrink};
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      const float weight = fast_exp2(scores[i] - top);
      const float4 x = widen(v[i]);
      total += weight;
      o = {o.x + weight * x.x, o.y + weight * x.y, o.z + weight * x.z, o.w + weight * x.w};
    }
  }
  const float inverse = __fdividef(1, total);
  static_cast<uint2*>(p.output)[row * 32 + lane] = {pack_bf16(o.x * inverse, o.y * inverse),
                                                    pack_bf16(o.z * inverse, o.w * inverse)};
  if (lane == 0) p.lse[row] = top + __log2f(total);
}

template <int kThreads>
__device__ void clear(const Problem& p, int first_token) {
  const auto bits_below = [&](int token) { return (1U << max(0, min(token - first_token, kRows))) - 1; };
  uint32_t blind = 0;  // a bit for each token that sees no key
#pragma unroll 1
  for (int first = 0; first < p.batch; first += 64) {
    for (const int half : {0, 32}) {  // two loads in flight
      const Sequence s = sequence_at(p, first + half + threadIdx.x % 32);
      blind |= bits_below(s.q_end - (s.kv_end - s.kv_start)) & ~bits_below(s.q_start);
    }
  }
  for (blind = __reduce_or_sync(kAllLanes, blind); blind != 0; blind &= blind - 1) {
    const int64_t token = first_token + __ffs(blind) - 1;
#pragma unroll
    for (int i = 0; i < kRowPieces; i += kThreads) {
      static_cast<uint4*>(p.output)[token * kRowPieces + i + threadIdx.x] = {};
    }
    if (threadIdx.x < kHeads) p.lse[token * kHeads + threadIdx.x] = -INFINITY;
  }
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads) prefill(const __grid_constant__ Problem p) {
  constexpr int kWarps = kThreads / 32, kBlocksPerKey = kHeads / kWarps;
  const int clearer = int(blockIdx.x) - p.total_kv * kBlocksPerKey;
  if (clearer >= 0) return clear<kThreads>(p, clearer * kRows);
  attend(p, blockIdx.x / kBlocksPerKey, blockIdx.x % kBlocksPerKey * kWarps + threadIdx.x / 32);
}

template <int kThreads>
void launch(const Problem& p, cudaStream_t stream) {
  const int blocks = p.total_kv * (kHeads * 32 / kThreads) + (p.total_q + kRows - 1) / kRows;
  prefill<kThreads><<<blocks, kThreads, 0, stream>>>(p);
}

}  // namespace

extern "C" void run(const wf_call* call) {
  const wf_tensor* in = call->inputs;
  const Problem p = {.q = static_cast<const uint2*>(in[0].data),
                     .k = static_cast<const uint2*>(in[1].data),
                     .v = static_cast<const uint2*>(in[2].data),
                     .q_starts = static_cast<const int*>(in[3].data),
                     .kv_starts = static_cast<const int*>(in[4].data),
                     .pages = static_cast<const int*>(in[5].data),
                     .output = call->outputs[0].data,
                     .lse = static_cast<float*>(call->outputs[1].data),
                     .scale = static_cast<float>(in[6].scalar * M_LOG2E),
                     .batch = static_cast<int>(in[3].elements - 1),
                     .total_q = static_cast<int>(in[0].shape[0]),
                     .total_kv = static_cast<int>(in[5].elements)};
  const auto stream = static_cast<cudaStream_t>(call->stream);
  if (p.total_q == 0) return;
  if (p.total_kv > std::min<int64_t>(kFewKeys, int64_t{2} * kStep * p.batch)) return packed_heads::run(call);
  // A small call is all latency, which is least with its warps spread over the multiprocessors.
  if (p.total_q <= 1024) return launch<32>(p, stream);
  launch<256>(p, stream);
}
