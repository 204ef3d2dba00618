// Prefill where most queries see no key, so that nearly all the output is zeros. One kernel has two kinds of block.
// Every query that sees a key has a last key of its own, so the first blocks are numbered by key: they attend, a warp
// to a head, and read their pages without waiting for the offsets. The others write zeros over the remaining rows. It
// is correct at any size, but uses no tensor cores: for real prompts, see paged_prefill.
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <warpforge.h>

#include <cmath>
#include <cstdint>

namespace {

constexpr uint32_t kAllLanes = ~0U;
constexpr int kHeads = 32;
constexpr int kKeyHeads = 8;
constexpr int kRowPieces = 512;  // a token's output, in 16 bytes
constexpr int kStep = 8;         // keys in flight

struct Problem {
  const uint2 *q, *k, *v;
  const int *q_starts, *kv_starts, *pages;
  void* output;
  float* lse;
  float scale;  // to base 2
  int batch, total_q, total_kv;
  int rows;  // that a block clears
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
  const uint2 packed_q = __ldg(p.q + row * 32 + lane);
  float4 o = {};
  float top = -INFINITY, total = 0;
#pragma unroll 1
  for (int key = last_key; key >= first_key; key -= kStep) {
    uint2 k[kStep], v[kStep];
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      const int64_t page = __shfl_sync(kAllLanes, pages, min(i, key - first_key));
      k[i] = __ldg(p.k + (page * kKeyHeads + head / 4) * 32 + lane);
      v[i] = __ldg(p.v + (page * kKeyHeads + head / 4) * 32 + lane);
    }
    if (key - kStep >= first_key) pages = look_up(key - kStep);
    const float4 q = widen(packed_q);
    float s[kStep], high = top;
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      const float4 x = widen(k[i]);
      s[i] = q.x * x.x + q.y * x.y + q.z * x.z + q.w * x.w;
    }
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
#pragma unroll
      for (float& score : s) score += __shfl_xor_sync(kAllLanes, score, distance);
    }
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      s[i] = key - i >= first_key ? s[i] * p.scale : -INFINITY;
      high = fmaxf(high, s[i]);
    }
    const float shrink = fast_exp2(top - high);
    top = high;
    total *= shrink;
    o = {o.x * shrink, o.y * shrink, o.z * shrink, o.w * shrink};
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      const float weight = fast_exp2(s[i] - top);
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

template <int kThreads, int kPolicy>
__device__ void clear(const Problem& p, int first_token) {
  const auto bits_below = [&](int token) { return (1U << max(0, min(token - first_token, p.rows))) - 1; };
  uint32_t blind = 0;  // a bit for each token that sees no key
#pragma unroll 1
  for (int first = 0; first < p.batch; first += 64) {
    for (const int half : {0, 32}) {
      const Sequence s = sequence_at(p, first + half + threadIdx.x % 32);
      blind |= bits_below(s.q_end - (s.kv_end - s.kv_start)) & ~bits_below(s.q_start);
    }
  }
  if constexpr (kPolicy == 3) {
    __shared__ uint4 zeros[kRowPieces];
    for (int i = threadIdx.x; i < kRowPieces; i += kThreads) zeros[i] = {};
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    if (threadIdx.x >= 32) return;
    for (blind = __reduce_or_sync(kAllLanes, blind); blind != 0; blind &= blind - 1) {
      const int64_t token = first_token + __ffs(blind) - 1;
      if (threadIdx.x == 0)
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 8192;" ::"l"(
                         static_cast<uint4*>(p.output) + token * kRowPieces),
                     "r"(uint32_t(__cvta_generic_to_shared(zeros)))
                     : "memory");
      p.lse[token * kHeads + threadIdx.x] = -INFINITY;
    }
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
    return;
  }
  for (blind = __reduce_or_sync(kAllLanes, blind); blind != 0; blind &= blind - 1) {
    const int64_t token = first_token + __ffs(blind) - 1;
#pragma unroll
    for (int i = 0; i < kRowPieces; i += kThreads) {
      uint4* to = static_cast<uint4*>(p.output) + token * kRowPieces + i + threadIdx.x;
      if constexpr (kPolicy == 0) *to = {};
      if constexpr (kPolicy == 1) __stcs(to, uint4{});
      if constexpr (kPolicy == 2) __stcg(to, uint4{});
    }
    if (threadIdx.x < kHeads) p.lse[token * kHeads + threadIdx.x] = -INFINITY;
  }
}

template <int kThreads, int kPolicy>
__global__ void __launch_bounds__(kThreads) prefill(const __grid_constant__ Problem p) {
  constexpr int kWarps = kThreads / 32, kBlocksPerKey = kHeads / kWarps;
  const int clearer = int(blockIdx.x) - p.total_kv * kBlocksPerKey;
  if (clearer >= 0) return clear<kThreads, kPolicy>(p, clearer * p.rows);
  attend(p, blockIdx.x / kBlocksPerKey, blockIdx.x % kBlocksPerKey * kWarps + threadIdx.x / 32);
}

template <int kThreads, int kPolicy>
void launch(const wf_call* call, int rows) {
  const wf_tensor* in = call->inputs;
  const Problem p = {static_cast<const uint2*>(in[0].data),
                     static_cast<const uint2*>(in[1].data),
                     static_cast<const uint2*>(in[2].data),
                     static_cast<const int*>(in[3].data),
                     static_cast<const int*>(in[4].data),
                     static_cast<const int*>(in[5].data),
                     call->outputs[0].data,
                     static_cast<float*>(call->outputs[1].data),
                     static_cast<float>(in[6].scalar * M_LOG2E),
                     static_cast<int>(in[3].elements - 1),
                     static_cast<int>(in[0].shape[0]),
                     static_cast<int>(in[5].elements),
                     rows};
  if (p.total_q == 0) return;
  const int blocks = p.total_kv * (kHeads * 32 / kThreads) + (p.total_q + rows - 1) / rows;
  prefill<kThreads, kPolicy><<<blocks, kThreads, 0, static_cast<cudaStream_t>(call->stream)>>>(p);
}

}  // namespace

extern "C" void run(const wf_call* call) { launch<128, 0>(call, call->inputs[0].shape[0] > 1024 ? 2 : 1); }
