// Paged decode with no staging. A cluster takes one key head of one sequence, and its warps take turns at 16 keys each.
// A product does not care about the order of its dimensions, so 16-byte loads from the pages are tensor-core operands
// as they arrive. The warps' sums meet in shared memory and the blocks' in the first block's, so there is no second
// kernel.
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <warpforge.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace {

constexpr uint32_t kAllLanes = ~0U;
constexpr int kKeyHeads = 8;
constexpr int kHeadPieces = 16;  // of 16 bytes
constexpr int kPagePieces = kKeyHeads * kHeadPieces;
constexpr int kStep = 16;           // keys
constexpr int kWindow = 128;        // sequences that are sorted together
constexpr float kNoScore = -1e30F;  // finite, so that a query with no key gives no NaN

struct Problem {
  const uint4 *q, *k, *v;
  const int *starts, *pages;
  uint2* output;
  float* lse;
  float scale;  // to base 2
  int batch, total_kv;
  int splits;  // blocks in a cluster
  bool longest_first, prefetch;
};

// Unnormalised attention over some keys, for the four query heads.
struct Partial {
  float4 sums[4][33];  // padded against bank conflicts
  float2 weights[4];   // the top score, and the sum of weights
};

template <int kPolicy>
__device__ uint4 stream(const uint4* from) {
  uint4 r;
  if constexpr (kPolicy == 0) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "l"(from));
  } else {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "l"(from), "l"(policy));
  }
  return r;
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

__device__ uint32_t word(const uint4& piece, int i) {
  return i == 0 ? piece.x : i == 1 ? piece.y : i == 2 ? piece.z : piece.w;
}

// One warp's share of the keys. Scores are q k^T, with a head in each row, and the sums v^T p^T, with one in each
// column.
template <int kPolicy>
__device__ void attend(const Problem& p, int sequence, int head, int first, int end, int stride, Partial& result) {
  const int lane = threadIdx.x % 32, row = lane / 4, column = lane % 4;
  // Past the end the last key is read again, and masked.
  const auto look_up = [&](int key) { return __ldg(p.pages + min(key + lane % kStep, end - 1)); };
  uint4 q[4], k[2][4], v[4][2];
  const auto address = [&](const uint4* cache, int pages, int key) {
    return cache + int64_t{__shfl_sync(kAllLanes, pages, key)} * kPagePieces + head * kHeadPieces;
  };
  const auto load_keys = [&](int pages) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4* from = address(p.k, pages, 8 * i + row) + column;
#pragma unroll
      for (int j = 0; j < 4; ++j) k[i][j] = stream<kPolicy>(from + 4 * j);
    }
  };
  const auto load_values = [&](int pages) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4* from = address(p.v, pages, i / 2 * 8 + 2 * column + i % 2) + row;
#pragma unroll
      for (int j = 0; j < 2; ++j) v[i][j] = stream<kPolicy>(from + 8 * j);
    }
  };

  float o[8][4] = {}, top = kNoScore, total = 0;
  int next_pages = 0;
  if (first < end) {
    const int pages = look_up(first);
    next_pages = look_up(first + stride);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      q[j] = __ldg(p.q + ((int64_t{sequence} * kKeyHeads + head) * 4 + row % 4) * kHeadPieces + column + 4 * j);
    load_keys(pages);
    load_values(pages);
  }
  for (int key = first; key < end; key += stride) {
    const bool more = key + stride < end;
    const int pages = next_pages;
    next_pages = look_up(key + 2 * stride);
    // A piece of q fills both halves of the rows: the upper meet the keys' first four words, and the lower the rest.
    float s[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float upper[4] = {}, lower[4] = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        multiply(upper, {q[j].x, q[j].z, q[j].y, q[j].w}, k[i][j].x, k[i][j].y);
        multiply(lower, {q[j].x, q[j].z, q[j].y, q[j].w}, k[i][j].z, k[i][j].w);
      }
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        s[2 * i + j] = key + 8 * i + 2 * column + j < end ? (upper[j] + lower[2 + j]) * p.scale : -INFINITY;
      }
    }
    if (more) load_keys(pages);

    float high = fmaxf(fmaxf(s[0], s[1]), fmaxf(s[2], s[3]));
    high = fmaxf(high, __shfl_xor_sync(kAllLanes, high, 1));
    high = fmaxf(fmaxf(high, top), __shfl_xor_sync(kAllLanes, high, 2));
    const float shrink = fast_exp2(top - high);
    top = high;
    total *= shrink;
#pragma unroll
    for (float& score : s) total += score = fast_exp2(score - top);
    const float shrinks[2] = {__shfl_sync(kAllLanes, shrink, 8 * column),
                              __shfl_sync(kAllLanes, shrink, 8 * column + 4)};
    const uint32_t early = pack_bf16(s[0], s[1]), late = pack_bf16(s[2], s[3]);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto pair = [&](int j, int halves) {
        return __byte_perm(word(v[j][i / 4], i % 4), word(v[j + 1][i / 4], i % 4), halves);
      };
#pragma unroll
      for (int j = 0; j < 4; ++j) o[i][j] *= shrinks[j % 2];
      multiply(o[i], {pair(0, 0x5410), pair(0, 0x7632), pair(2, 0x5410), pair(2, 0x7632)}, early, late);
    }
    if (more) load_values(pages);
  }

  total += __shfl_xor_sync(kAllLanes, total, 1);
  total += __shfl_xor_sync(kAllLanes, total, 2);
  if (column == 0 && row < 4) result.weights[row] = {top, total};
  if (column >= 2) return;
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      result.sums[2 * column + j][i / 4 * 16 + 2 * row + i / 2 % 2] = {o[i][j], o[i][2 + j], o[i + 1][j],
                                                                       o[i + 1][2 + j]};
    }
  }
}

// Merges partials. Each of 128 threads gets four dimensions of one head.
template <int kMost>
__device__ void merge(const Partial* partials, int count, float4& sums, float2& weights) {
  const int head = threadIdx.x / 32, lane = threadIdx.x % 32;
  sums = {};
  weights = {kNoScore, 0};
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (i < count) weights.x = fmaxf(weights.x, partials[i].weights[head].x);
  }
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (i >= count) continue;
    const float2 its = partials[i].weights[head];
    const float4 part = partials[i].sums[head][lane];
    const float share = fast_exp2(its.x - weights.x);
    weights.y += share * its.y;
    sums = {sums.x + share * part.x, sums.y + share * part.y, sums.z + share * part.z, sums.w + share * part.w};
  }
}

__device__ uint32_t in_first_block(const void* local) {
  uint32_t remote;
  asm("mapa.shared::cluster.u32 %0, %1, 0;" : "=r"(remote) : "r"(uint32_t(__cvta_generic_to_shared(local))));
  return remote;
}

__device__ void send(Partial& to, uint64_t& barrier, float4 sums, float2 weights) {
  const int head = threadIdx.x / 32, lane = threadIdx.x % 32;
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   in_first_block(&to.sums[head][lane])),
               "f"(sums.x), "f"(sums.y), "f"(sums.z), "f"(sums.w), "r"(in_first_block(&barrier))
               : "memory");
  if (lane != 0) return;
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                   in_first_block(&to.weights[head])),
               "f"(weights.x), "f"(weights.y), "r"(in_first_block(&barrier))
               : "memory");
}

__device__ void expect_partials(uint64_t& barrier, int count) {
  constexpr int kSent = 128 * sizeof(float4) + 4 * sizeof(float2);
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1;\n"
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
      "fence.mbarrier_init.release.cluster;" ::"r"(uint32_t(__cvta_generic_to_shared(&barrier))),
      "r"(count * kSent)
      : "memory");
}

__device__ void await_partials(uint64_t& barrier) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0;\n"
      "@!done bra again; }" ::"r"(uint32_t(__cvta_generic_to_shared(&barrier)))
      : "memory");
}

// The sequence that has this place when each window of them is sorted by falling length.
__device__ int by_length(const Problem& p, int place) {
  __shared__ int lengths[kWindow], found;
  const int first = place / kWindow * kWindow, count = min(kWindow, p.batch - first), own = threadIdx.x;
  if (own < count) lengths[own] = p.starts[first + own + 1] - p.starts[first + own];
  __syncthreads();
  if (own < count) {
    int longer = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) longer += lengths[i] + (i < own) > lengths[own];
    if (first + longer == place) found = first + own;
  }
  __syncthreads();
  return found;
}

// Asks L2 for an even share of all the pages, which needs no offsets and keeps the memory busy however ragged they are.
__device__ void prefetch_pages(const Problem& p) {
  const int blocks = gridDim.x * gridDim.y, block = blockIdx.y * gridDim.x + blockIdx.x;
  const int key = threadIdx.x / 2 * blocks + block;
  if (key >= p.total_kv) return;
  const uint4* page = (threadIdx.x % 2 == 0 ? p.k : p.v) + int64_t{__ldg(p.pages + key)} * kPagePieces;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(page), "n"(kPagePieces * 16));
}

template <int kWarps, int kSplits, int kPolicy>
__global__ void __launch_bounds__(32 * kWarps, kWarps == 16 ? 1 : 12 / kWarps)
    decode(const __grid_constant__ Problem p) {
  extern __shared__ Partial partials[];  // the warps', then the blocks'
  __shared__ uint64_t barrier;
  const int split = blockIdx.x % kSplits, head = blockIdx.x / kSplits % kKeyHeads, warp = threadIdx.x / 32;
  int sequence = blockIdx.x / (kSplits * kKeyHeads);
  if (p.longest_first) sequence = by_length(p, sequence);
  const int start = p.batch == 1 ? 0 : __ldg(p.starts + sequence);
  const int end = p.batch == 1 ? p.total_kv : __ldg(p.starts + sequence + 1);
  if (p.prefetch) prefetch_pages(p);
  if constexpr (kSplits > 1) {
    if (threadIdx.x == 0 && split == 0) expect_partials(barrier, kSplits);
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;");
  }
  attend<kPolicy>(p, sequence, head, __shfl_sync(kAllLanes, start + (warp * kSplits + split) * kStep, 0),
                  __shfl_sync(kAllLanes, end, 0), kWarps * kSplits * kStep, partials[warp]);
  __syncthreads();
  if constexpr (kSplits > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  if (warp >= 4) return;
  float4 sums;
  float2 weights;
  merge<kWarps>(partials, kWarps, sums, weights);
  if constexpr (kSplits > 1) {
    send(partials[kWarps + split], barrier, sums, weights);
    if (split != 0) return;
    await_partials(barrier);
    merge<kSplits>(partials + kWarps, kSplits, sums, weights);
  }
  const float inverse = weights.y > 0 ? __fdividef(1, weights.y) : 0;
  const int64_t row = (int64_t{sequence} * kKeyHeads + head) * 4 + warp;
  p.output[row * 32 + threadIdx.x % 32] = {pack_bf16(sums.x * inverse, sums.y * inverse),
                                           pack_bf16(sums.z * inverse, sums.w * inverse)};
  if (threadIdx.x % 32 == 0) p.lse[row] = weights.x + __log2f(weights.y);
}

template <int kWarps, int kSplits, int kPolicy>
void launch(const wf_call* call, bool longest_first, bool prefetch) {
  const wf_tensor* in = call->inputs;
  const Problem p = {static_cast<const uint4*>(in[0].data),
                     static_cast<const uint4*>(in[1].data),
                     static_cast<const uint4*>(in[2].data),
                     static_cast<const int*>(in[3].data),
                     static_cast<const int*>(in[4].data),
                     static_cast<uint2*>(call->outputs[0].data),
                     static_cast<float*>(call->outputs[1].data),
                     static_cast<float>(in[5].scalar * M_LOG2E),
                     static_cast<int>(in[0].shape[0]),
                     static_cast<int>(in[4].elements),
                     kSplits,
                     longest_first,
                     prefetch};
  const auto kernel = decode<kWarps, kSplits, kPolicy>;
  constexpr int kBytes = (kWarps + kSplits) * sizeof(Partial);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {kSplits, 1, 1};
  const cudaLaunchConfig_t config = {p.batch * kKeyHeads * kSplits,           32 * kWarps, kBytes,
                                     static_cast<cudaStream_t>(call->stream), &cluster,    kSplits > 1};
  cudaLaunchKernelEx(&config, kernel, p);
}

}  // namespace

#ifndef POLICY
#define POLICY 0
#endif
extern "C" void run(const wf_call* call) {
  const int64_t batch = call->inputs[0].shape[0], keys = call->inputs[4].elements;
  if (batch == 0) return;
  if (batch <= 2 && keys > 1024) return launch<6, 16, POLICY>(call, false, false);
  if (batch <= 8) return launch<4, 8, POLICY>(call, false, false);
  if (batch <= 16) return launch<6, 2, POLICY>(call, false, false);
  launch<4, 4, POLICY>(call, true, false);
}
