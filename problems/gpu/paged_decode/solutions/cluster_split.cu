// Paged decode with no staging. A cluster takes one key head of one sequence, and its warps take turns at 16 keys each.
// A dot product does not care about the order of its terms, so 16-byte loads from the pages feed the tensor cores as
// they are. The warps' sums meet in shared memory, and the blocks' in the first block's: there is no second kernel.
#include <cuda_runtime.h>
#include <warpforge.h>

#include <cmath>
#include <cstdint>

namespace {

constexpr uint32_t kAllLanes = ~0U;
constexpr int kKeyHeads = 8;
constexpr int kHeadPieces = 16;  // of 16 bytes
constexpr int kPagePieces = kKeyHeads * kHeadPieces;
constexpr int kStep = 16;           // keys
constexpr float kNoScore = -1e30F;  // finite, so that a query with no key gives no NaN

struct Problem {
  const uint4 *q, *k, *v;
  const int *starts, *pages;
  uint2* output;
  float* lse;
  float scale;  // to base 2
  int batch, total_kv;
  bool fetch_ahead;  // a warp asks L2 for its second and third steps at once
};

// Unnormalised attention over some keys, for the four query heads.
struct Partial {
  float4 sums[4][33];  // padded against bank conflicts
  float2 weights[4];   // the top score, and the sum of weights
};

// Each byte is read once, so it passes L1 by.
__device__ uint4 stream(const uint4* from) {
  uint4 r;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "l"(from));
  return r;
}

__device__ void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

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

// One warp's share of the keys. Scores are q k^T, with a head to a row. Sums are v^T p^T, with a head to a column.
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
      for (int j = 0; j < 4; ++j) k[i][j] = stream(from + 4 * j);
    }
  };
  const auto load_values = [&](int pages) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4* from = address(p.v, pages, i / 2 * 8 + 2 * column + i % 2) + row;
#pragma unroll
      for (int j = 0; j < 2; ++j) v[i][j] = stream(from + 8 * j);
    }
  };

  const auto fetch_ahead = [&](int pages) {
    const int64_t line = int64_t{pages} * kPagePieces + head * kHeadPieces + lane / kStep * 8;
    prefetch(p.k + line);
    prefetch(p.v + line);
  };

  float o[8][4] = {}, top = kNoScore, total = 0;
  int next_pages = 0;
  if (first < end) {
    const int pages = look_up(first);
    next_pages = look_up(first + stride);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      q[j] = __ldg(p.q + ((int64_t{sequence} * kKeyHeads + head) * 4 + row % 4) * kHeadPieces + column + 4 * j);
    }
    const int later_pages = p.fetch_ahead ? look_up(first + 2 * stride) : 0;
    load_keys(pages);
    load_values(pages);
    if (p.fetch_ahead && first + stride < end) fetch_ahead(next_pages);
    if (p.fetch_ahead && first + 2 * stride < end) fetch_ahead(later_pages);
  }
  for (int key = first; key < end; key += stride) {
    const bool more = key + stride < end;
    const int pages = next_pages;
    next_pages = look_up(key + 2 * stride);
    // A piece of q fills both halves of the rows: the upper meet the first half of the key's piece, the lower the rest.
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
template <int kCount>
__device__ void merge(const Partial* partials, float4& sums, float2& weights) {
  const int head = threadIdx.x / 32, lane = threadIdx.x % 32;
  sums = {};
  weights = {kNoScore, 0};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    weights.x = fmaxf(weights.x, partials[i].weights[head].x);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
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

template <int kWarps, int kSplits>
__global__ void __launch_bounds__(32 * kWarps, 12 / kWarps) decode(const __grid_constant__ Problem p) {
  extern __shared__ Partial partials[];  // the warps', then the blocks'
  __shared__ uint64_t barrier;
  const int split = blockIdx.x % kSplits, head = blockIdx.x / kSplits % kKeyHeads, warp = threadIdx.x / 32;
  const int sequence = blockIdx.x / (kSplits * kKeyHeads);
  // The page numbers can be on their way to L2 before the offsets say who needs which.
  if (threadIdx.x == 32 && blockIdx.x < (p.total_kv + 31) / 32) prefetch(p.pages + blockIdx.x * 32);
  const int start = p.batch == 1 ? 0 : __ldg(p.starts + sequence);
  const int end = p.batch == 1 ? p.total_kv : __ldg(p.starts + sequence + 1);
  if constexpr (kSplits > 1) {
    if (threadIdx.x == 0 && split == 0) expect_partials(barrier, kSplits);
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;");
  }
  // The shuffles tell the compiler that the loop is the same for the whole warp.
  const int first = __shfl_sync(kAllLanes, start + (warp * kSplits + split) * kStep, 0);
  attend(p, sequence, head, first, __shfl_sync(kAllLanes, end, 0), kWarps * kSplits * kStep, partials[warp]);
  __syncthreads();
  if constexpr (kSplits > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  if (warp >= 4) return;
  float4 sums;
  float2 weights;
  merge<kWarps>(partials, sums, weights);
  if constexpr (kSplits > 1) {
    send(partials[kWarps + split], barrier, sums, weights);
    if (split != 0) return;
    await_partials(barrier);
    merge<kSplits>(partials + kWarps, sums, weights);
  }
  const float inverse = weights.y > 0 ? __fdividef(1, weights.y) : 0;
  const int64_t row = (int64_t{sequence} * kKeyHeads + head) * 4 + warp;
  p.output[row * 32 + threadIdx.x % 32] = {pack_bf16(sums.x * inverse, sums.y * inverse),
                                           pack_bf16(sums.z * inverse, sums.w * inverse)};
  if (threadIdx.x % 32 == 0) p.lse[row] = weights.x + __log2f(weights.y);
}

template <int kWarps, int kSplits>
void launch(const Problem& p, cudaStream_t stream) {
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {kSplits, 1, 1}}};
  const cudaLaunchConfig_t config = {.gridDim = p.batch * kKeyHeads * kSplits,
                                     .blockDim = 32 * kWarps,
                                     .dynamicSmemBytes = (kWarps + kSplits) * sizeof(Partial),
                                     .stream = stream,
                                     .attrs = &cluster,
                                     .numAttrs = kSplits > 1};
  cudaLaunchKernelEx(&config, decode<kWarps, kSplits>, p);
}

}  // namespace

extern "C" void run(const wf_call* call) {
  const wf_tensor* in = call->inputs;
  const int batch = static_cast<int>(in[0].shape[0]), total_kv = static_cast<int>(in[4].elements);
  const Problem p = {.q = static_cast<const uint4*>(in[0].data),
                     .k = static_cast<const uint4*>(in[1].data),
                     .v = static_cast<const uint4*>(in[2].data),
                     .starts = static_cast<const int*>(in[3].data),
                     .pages = static_cast<const int*>(in[4].data),
                     .output = static_cast<uint2*>(call->outputs[0].data),
                     .lse = static_cast<float*>(call->outputs[1].data),
                     .scale = static_cast<float>(in[5].scalar * M_LOG2E),
                     .batch = batch,
                     .total_kv = total_kv,
                     .fetch_ahead = total_kv <= 4096};  // with more keys the memory is busy anyway
  const auto stream = static_cast<cudaStream_t>(call->stream);
  if (batch == 0) return;
  // Long sequences are split for balance. Short ones only while all blocks fit at once: each costs time to start.
  if (batch == 1 && total_kv > 512) return launch<8, 8>(p, stream);
  if (batch <= 5) return launch<4, 8>(p, stream);
  if (total_kv / batch > 256) return launch<4, 4>(p, stream);
  if (batch <= 16) return launch<6, 2>(p, stream);
  launch<4, 1>(p, stream);
}
