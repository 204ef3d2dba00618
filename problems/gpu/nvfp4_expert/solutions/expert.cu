// An NVFP4 gated expert on BF16 tensor cores, whose weights are never written out wide.
//
// The weights are wgmma's register operand: each thread loads packed codes straight from global memory and widens them
// exactly, four instructions to a pair, while the previous products run. The order of K is free, so the activations
// are stored in the order in which the codes unpack most cheaply. A thread holds a channel's gate row and its up row,
// so SiLU, the product and the tensor's largest value cost no pass of their own. Activations go to their E2M1 buckets
// by one floating-point addition. Each of the five kernels starts while the one before it ends.
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <warpforge.h>

#include <algorithm>
#include <array>

#include "hopper.h"

namespace {

using namespace hopper;

constexpr int kHidden = 2048, kIntermediate = 5120;
constexpr int kScaleBlock = 16;

struct Weight {
  const uint8_t *codes, *scales;
  const float* scale;
};

__device__ inline void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// ---- Quantising activations

constexpr int kSurveyBlocks = 128, kSurveyThreads = 512;

struct Statistics {
  float x_largest[kSurveyBlocks];
  float gated_largest;
  float x_scale, gated_scale;
};

// Sizes are ordered like their bits.
__device__ inline float warp_largest(float size) {
  return __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(size)));
}

__device__ inline __nv_bfloat162 as_pair(uint32_t bits) { return reinterpret_cast<const __nv_bfloat162&>(bits); }
__device__ inline uint32_t as_bits(__nv_bfloat162 pair) { return reinterpret_cast<const uint32_t&>(pair); }

__device__ inline float largest_of(uint4 v) {
  const auto larger = [](uint32_t a, uint32_t b) { return __hmax2(__habs2(as_pair(a)), __habs2(as_pair(b))); };
  const __nv_bfloat162 pair = __hmax2(larger(v.x, v.y), larger(v.z, v.w));
  return __bfloat162float(__hmax(pair.x, pair.y));
}

// Asks L2 for one piece of a weight, if it has so many.
__device__ inline void prefetch(const Weight& weight, int piece) {
  constexpr int kPiece = 4096, kScaleBytes = kHidden * kIntermediate / kScaleBlock;
  constexpr int kScalePieces = kScaleBytes / kPiece;
  if (piece >= 9 * kScalePieces) return;
  const uint8_t* from =
      piece < kScalePieces ? weight.scales + piece * kPiece : weight.codes + (piece - kScalePieces) * kPiece;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "n"(kPiece));
}

__global__ void __launch_bounds__(kSurveyThreads, 1)
    survey(const uint4* __restrict__ x, int count, Statistics* statistics, Weight gate, Weight up, bool fetch) {
  __shared__ float of_warps[kSurveyThreads / 32];
  let_next_kernel_start();
  constexpr int kStride = kSurveyBlocks * kSurveyThreads;
  float largest = 0;
  for (int i = blockIdx.x * kSurveyThreads + threadIdx.x; i < count; i += 8 * kStride) {
    uint4 values[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] = i + j * kStride < count ? x[i + j * kStride] : uint4{};
#pragma unroll
    for (int j = 0; j < 8; ++j) largest = fmaxf(largest, largest_of(values[j]));
  }
  of_warps[threadIdx.x / 32] = warp_largest(largest);
  __syncthreads();
  largest = warp_largest(of_warps[threadIdx.x % (kSurveyThreads / 32)]);
  if (threadIdx.x == 0) statistics->x_largest[blockIdx.x] = largest, statistics->gated_largest = 0;
  const int piece = threadIdx.x * gridDim.x + blockIdx.x;
  if (fetch) prefetch(gate, piece), prefetch(up, piece);
}

// E2M1's thresholds (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5; ties to even) are those of rounding to one fraction bit,
// which adding 2^22 times the value's power of two does.
__device__ inline float nearest_e2m1(float value) {
  const float size = fminf(fabsf(value), 6.f);
  const float power = fmaxf(__uint_as_float(__float_as_uint(size) & 0x7f800000), 1.f);
  return copysignf(__fmaf_rn(power, -0x1p22f, __fmaf_rn(power, 0x1p22f, size)), value);
}

// Eight values, as the pairs (i, i + 4) that `widen` makes of a word of codes.
__device__ inline void quantise_eight(uint4 values, float inverse, __nv_bfloat162 scale, uint32_t* to) {
  const uint32_t words[] = {values.x, values.y, values.z, values.w};
  const auto code = [&](int i) {
    return nearest_e2m1(__uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16) * inverse);
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) to[4 * i] = as_bits(__hmul2(as_pair(pack(code(i), code(i + 4))), scale));
}

constexpr int kQuantiseThreads = 256, kQuantiseTokens = kQuantiseThreads / 8;

// Writes codes times block scales. A warp takes 128 columns of 4 tokens, and moves value 8j + i + 4e of scale block
// 2c + s to column 64s + 32j + 8i + 2c + e. The gated values come as [column / 8][pitch tokens][8].
template <bool kGated>
__global__ void __launch_bounds__(kQuantiseThreads)
    quantise(const uint4* from, uint4* to, int tokens, int pitch, Statistics* statistics) {
  constexpr int kPieces = (kGated ? kIntermediate : kHidden) / 8;
  __shared__ uint4 shuffled[kQuantiseThreads / 32][8][9];
  let_next_kernel_start();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_token = blockIdx.y * kQuantiseTokens + warp * 4, token = min(first_token + lane / 8, tokens - 1);
  const int piece = blockIdx.x * 16 + lane % 8 * 2;
  if (kGated) wait_for_previous_kernel();
  from += kGated ? size_t(piece) * pitch + token : size_t(token) * kPieces + piece;
  const uint4 low = __ldcg(from), high = __ldcg(from + (kGated ? pitch : 1));
  float largest;
  if (kGated) {
    largest = __ldcg(&statistics->gated_largest);
  } else {
    wait_for_previous_kernel();
    const float4 four = __ldcg(reinterpret_cast<const float4*>(statistics->x_largest) + lane);
    largest = warp_largest(fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)));
  }
  const float tensor_scale = fmaxf(largest * float(1.0 / (6 * 448)), 1e-30f);
  if (blockIdx.x + blockIdx.y + threadIdx.x == 0)
    (kGated ? statistics->gated_scale : statistics->x_scale) = tensor_scale;
  const float scale = float(__nv_fp8_e4m3(fmaxf(largest_of(low), largest_of(high)) * __frcp_rn(6 * tensor_scale)));
  const float inverse = __frcp_rn(scale * tensor_scale);
  uint32_t* row = reinterpret_cast<uint32_t*>(shuffled[warp][lane / 8 * 2 + lane % 2]) + lane % 8 / 2;
  quantise_eight(low, inverse, __float2bfloat162_rn(scale), row);
  quantise_eight(high, inverse, __float2bfloat162_rn(scale), row + 16);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int own = first_token + 2 * i + lane / 16;
    if (own < tokens)
      to[size_t(own) * kPieces + blockIdx.x * 16 + lane % 16] = shuffled[warp][4 * i + lane / 8][lane % 8];
  }
}

// ---- The projections

constexpr int kThreads = 384;  // two warpgroups that multiply 64 weight rows each, and one that feeds them
constexpr int kMostStages = 16, kBarrierBytes = 1024;
constexpr int kSpan = 4 * kDepth;    // of K, whose codes a thread loads at once
constexpr float kWidenedUnit = 256;  // `widen` gives weights this many times too small

struct Plan {
  int tokens;  // of a tile
  int pair;    // 2 if two blocks share their activations by multicast, else 1
  int splits;  // of K
  int stages;
  __host__ __device__ int box_rows() const { return round_up(tokens / pair, 8); }
};

struct Projection {
  Weight upper, lower;  // a thread's two rows: gate and up, or both of down
  bf16* out;
  int tokens, pitch;
  Statistics* statistics;
  Weight next;  // to fetch into L2
};

// A thread's codes and block scales for one span of its two rows.
struct Packed {
  uint4 codes[2][2];
  uint32_t scales[2][2];
};

template <bool kGated>
struct Block {
  static constexpr int kColumns = kGated ? kHidden : kIntermediate;
  static constexpr int kWarpRows = kGated ? 8 : 16, kRowTiles = (kGated ? kIntermediate : kHidden) / (8 * kWarpRows);
  int pair, side, split, first_span, last_span, tiles;
  uint32_t base;

  __device__ Block(const Projection& job, const Plan& plan, uint32_t shared) : pair(plan.pair), base(shared) {
    side = blockIdx.x & (pair - 1), split = blockIdx.x >> (pair - 1);
    first_span = kColumns / kSpan * split / plan.splits, last_span = kColumns / kSpan * (split + 1) / plan.splits;
    tiles = kRowTiles / pair * ceil_div(job.tokens, plan.tokens);
  }
  __device__ uint32_t full(int stage) const { return base + stage * 8; }
  __device__ uint32_t empty(int stage) const { return full(kMostStages + stage); }
  __device__ int token_tile(int tile) const { return tile * pair / kRowTiles; }
  __device__ int warp_row(int tile) const {
    return ((tile * pair + side) % kRowTiles * 8 + threadIdx.x / 32) * kWarpRows;
  }

  __device__ Packed load(const Projection& job, int tile, int span) const {
    const int lane = threadIdx.x % 32;
    const uint32_t block = ((warp_row(tile) + lane / 4) * kColumns + span * kSpan) / kScaleBlock + lane % 4 * 2;
    Packed packed;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Weight& weight = row ? job.lower : job.upper;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint4& v = packed.codes[row][half];
        asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                     : "l"(weight.codes + block * 8 + half * 64)
                     : "memory");
        asm volatile("ld.global.L2::128B.u16 %0, [%1];"
                     : "=r"(packed.scales[row][half])
                     : "l"(weight.scales + block + half * 8)
                     : "memory");
      }
    }
    return packed;
  }
};

// One multiplication puts a code's sign on BF16's, and its other bits across the end of the exponent. That reads as
// the code's value times 2^-126, subnormals included, so the block scale is raised by as much as it can bear.
__device__ inline void widen(const Packed& packed, int step, uint32_t (&a)[4][4]) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const __half2 scales = __nv_cvt_fp8x2_to_halfraw2(packed.scales[row][step / 2], __NV_E4M3);
    const __nv_bfloat162 scale = __float2bfloat162_rn(__half2float(step % 2 ? scales.y : scales.x) * 0x1p118f);
    const uint4& codes = packed.codes[row][step / 2];
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t word = words[step % 2 * 2 + i / 4] >> (i & 2) * 4;
      const uint32_t spread = i % 2 ? (word & 0x00f000f0) * 0x104 : (word & 0x000f000f) * 0x1040;
      a[i / 2][i % 2 * 2 + row] = as_bits(__hmul2(as_pair(spread & 0x81c081c0), scale));
    }
  }
}

template <bool kGated>
__device__ inline void feed(const Block<kGated>& block, const Plan& plan, const CUtensorMap& x) {
  const int own_token = block.side * (plan.tokens - plan.box_rows());  // the halves may overlap
  prefetch_map(x);
  wait_for_previous_kernel();
  Ring ring;
  for (int tile = blockIdx.y; tile < block.tiles; tile += gridDim.y) {
    const int token = block.token_tile(tile) * plan.tokens + own_token;
#pragma unroll 1
    for (int k = block.first_span * kSpan; k < block.last_span * kSpan; k += kDepth, ring.advance(plan.stages)) {
      const uint32_t full = block.full(ring.stage),
                     to = block.base + kBarrierBytes + (ring.stage * plan.tokens + own_token) * kRowBytes;
      barrier_wait(block.empty(ring.stage), ring.parity ^ 1);
      barrier_expect(full, plan.pair * plan.box_rows() * kRowBytes);
      if (plan.pair == 2) {
        multicast_tile(to, x, k, token, full, 3 << 2 * block.split);
      } else {
        load_tile(to, x, k, token, full, kEvictNormal);
      }
    }
  }
}

// `next` holds the tile's first span on entry, and the following tile's on return.
template <int kTokens, bool kGated>
__device__ inline void multiply(Sums& sums, const Block<kGated>& block, const Projection& job, int stages, int tile,
                                Packed& next, Ring& ring) {
  const int lane = threadIdx.x % 32;
  const uint32_t empty = in_block(block.empty(0), block.split * block.pair + (lane & block.pair - 1));
  uint32_t a[2][4][4];
  int previous = 0;
#pragma unroll 1
  for (int span = block.first_span; span < block.last_span; ++span) {
    const Packed packed = next;
    const bool last = span + 1 == block.last_span;
    next = block.load(job, last ? tile + gridDim.y : tile, last ? block.first_span : span + 1);
#pragma unroll
    for (int step = 0; step < kSpan / kDepth; ++step, ring.advance(stages)) {
      const bool begun = step > 0 || span > block.first_span;
      const uint64_t b = tile_descriptor(block.base + kBarrierBytes + ring.stage * kTokens * kRowBytes);
      widen(packed, step, a[step % 2]);
      barrier_wait(block.full(ring.stage), ring.parity);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; ++i) wgmma<kTokens>(sums, a[step % 2][i], b + 2 * i, begun || i > 0);
      wgmma_commit();
      wgmma_wait<1>();
      if (begun && lane < block.pair) barrier_arrive(empty + previous * 8);
      previous = ring.stage;
    }
  }
  wgmma_finish(sums);
  if (lane < block.pair) barrier_arrive(empty + previous * 8);
}

// The reference rounds a product to BF16 before it applies the tensors' scales.
__device__ inline float2 scaled(float first, float second, float scale) {
  const uint32_t pair = pack(first, second);
  return {__uint_as_float(pair << 16) * scale, __uint_as_float(pair & 0xffff0000) * scale};
}

__device__ inline float silu(float value) {
  float power, inverse;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
  return value * inverse;
}

// Tokens past the end were read as zeros, and so leave the largest value alone.
template <int kTokens>
__device__ inline void store_gated(const Sums& sums, float gate_scale, float up_scale, uint32_t* to,
                                   __nv_bfloat162& largest) {
#pragma unroll
  for (int j = 0; j < kTokens / 8; ++j) {
    const float2 gate = scaled(sums[4 * j], sums[4 * j + 1], gate_scale),
                 up = scaled(sums[4 * j + 2], sums[4 * j + 3], up_scale);
    const uint32_t pair = pack(silu(gate.x) * up.x, silu(gate.y) * up.y);
    largest = __hmax2(largest, __habs2(as_pair(pair)));
    to[32 * j] = transpose_8x8(pair);
  }
}

template <int kTokens, bool kGated>
__device__ inline void compute(const Block<kGated>& block, const Projection& job, const Plan& plan, float4* inbox) {
  Packed next = block.load(job, blockIdx.y, block.first_span);
  const float upper = __ldg(job.upper.scale), lower = __ldg(job.lower.scale);
  wait_for_previous_kernel();
  const float scale = __ldcg(kGated ? &job.statistics->x_scale : &job.statistics->gated_scale) * kWidenedUnit;
  __nv_bfloat162 largest = as_pair(0);
  Sums sums;
  Ring ring;
  for (int tile = blockIdx.y; tile < block.tiles; tile += gridDim.y) {
    multiply<kTokens>(sums, block, job, plan.stages, tile, next, ring);
    const int row = block.warp_row(tile), token = block.token_tile(tile) * kTokens;
    if constexpr (kGated) {
      uint32_t* to = reinterpret_cast<uint32_t*>(job.out + size_t(row) * job.pitch + token * 8) + threadIdx.x % 32;
      store_gated<kTokens>(sums, scale * upper, scale * lower, to, largest);
    } else {
      const auto emit = [&](int j, float4 total) {
        const float2 left = scaled(total.x, total.y, scale * upper), right = scaled(total.z, total.w, scale * upper);
        store_transposed({left.x, left.y, right.x, right.y}, job.out + size_t(token + 8 * j) * kHidden + row, kHidden,
                         job.tokens - token - 8 * j, 16);
      };
      if (plan.splits > 1) {  // then a cluster has only one tile
        return reduce_in_cluster<kTokens>(sums, inbox, 256, plan.splits, block.split, block.side, plan.pair, emit);
      }
#pragma unroll
      for (int j = 0; j < kTokens / 8; ++j) emit(j, {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]});
    }
  }
  if constexpr (kGated) {
    const float size = warp_largest(__bfloat162float(__hmax(largest.x, largest.y)));
    if (threadIdx.x % 32 == 0) atomicMax(reinterpret_cast<int*>(&job.statistics->gated_largest), __float_as_int(size));
  }
}

template <int kTokens, bool kGated>
__global__ void __launch_bounds__(kThreads, 1)
    project(const __grid_constant__ CUtensorMap x, const Projection job, const Plan plan) {
  extern __shared__ __align__(1024) char shared[];
  let_next_kernel_start();
  const Block<kGated> block(job, plan, shared_address(shared));
  if (threadIdx.x < kMostStages) {
    barrier_init(block.full(threadIdx.x), 1);
    barrier_init(block.empty(threadIdx.x), 8 * plan.pair);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  if (plan.pair == 2) cluster_meet();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= 8) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 8) {
      if (elected()) feed(block, plan, x);
    } else if (job.next.codes) {
      wait_for_previous_kernel();
      prefetch(job.next, (threadIdx.x - 288) * gridDim.x * gridDim.y + blockIdx.y * gridDim.x + blockIdx.x);
    }
    __syncwarp();
    if (plan.splits > 1) return stand_by_for_reduction();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    compute<kTokens>(block, job, plan, reinterpret_cast<float4*>(shared + kBarrierBytes));
    if (plan.splits > 1) return;
  }
  if (plan.pair == 2) cluster_meet();  // the other block may still signal this one's barriers
}

// ---- Plans and launches

struct Width {
  int tokens;
  void (*kernels[2])(CUtensorMap, Projection, Plan);  // down, then gate and up
};

template <int... kTokens>
constexpr std::array<Width, sizeof...(kTokens)> widths() {
  return {Width{kTokens, {project<kTokens, false>, project<kTokens, true>}}...};
}

#ifndef WIDTHS
#define WIDTHS 48, 64, 96, 128, 192, 208, 248, 256
#endif
const auto kWidths = widths<WIDTHS>();

// How many clusters of that size run at once.
int resident_clusters(int size) {
  static int counts[9] = {};
  if (counts[size] == 0)
    counts[size] = Launch{dim3(size), kThreads, kSharedBytes, size}.resident_clusters(kWidths[0].kernels[0]);
  return counts[size];
}

int tile_count(bool gated, int tokens, const Plan& plan) {
  return (gated ? Block<true>::kRowTiles : Block<false>::kRowTiles) / plan.pair * ceil_div(tokens, plan.tokens);
}

Plan complete_plan(int tokens, int pair, int splits) {
  return {tokens, pair, splits, std::min(kMostStages, 160 * 1024 / (tokens * kRowBytes))};
}

// In clock cycles.
double estimate(bool gated, int tokens, const Plan& plan) {
  const int waves = ceil_div(tile_count(gated, tokens, plan), resident_clusters(plan.pair * plan.splits));
  if (plan.splits > 1 && (waves > 1 || gated)) return 1e30;
  const int steps = 4 * ceil_div((gated ? kHidden : kIntermediate) / kSpan, plan.splits);
  const double step = std::max(4.0 * plan.tokens + 40, 340.0) * (plan.pair == 2 ? 1 : 1.03);
  return waves * (steps * step + 300 + 8 * plan.tokens) + (plan.splits > 1 ? 1000 + 12 * plan.tokens : 0);
}

Plan choose_plan(bool gated, int tokens) {
  Plan best = {};
  double least = 1e30;
  for (const Width& width : kWidths) {
    for (int pair = 1; pair <= 2; ++pair) {
      for (int splits = 1; splits * pair <= 8; ++splits) {
        const Plan plan = complete_plan(width.tokens, pair, splits);
        const double cycles = estimate(gated, tokens, plan);
        if (cycles < least) least = cycles, best = plan;
      }
    }
  }
  return best;
}

struct Options {
  bool early = true, fetch_gate = true, fetch_down = true;
} options;

void launch_projection(bool gated, const bf16* x, const Projection& job, const Plan& plan, cudaStream_t stream) {
  const int cluster = plan.pair * plan.splits, tiles = tile_count(gated, job.tokens, plan);
  const int clusters = plan.splits > 1 ? tiles : std::min(tiles, resident_clusters(cluster));
  const int inbox = plan.splits > 1 ? inbox_bytes(plan.tokens, 256, plan.splits) : 0;
  const int bytes = kBarrierBytes + std::max(plan.stages * plan.tokens * kRowBytes, inbox);
  Launch{dim3(cluster, clusters), kThreads, bytes, cluster, options.early, stream}(
      std::ranges::find(kWidths, plan.tokens, &Width::tokens)->kernels[gated],
      tile_map(x, job.tokens, gated ? kHidden : kIntermediate, plan.box_rows()), job, plan);
}

char* scratch(size_t bytes) {
  static char* memory = nullptr;
  static size_t capacity = 0;
  if (bytes > capacity) {
    check(cudaFree(memory));
    check(cudaMalloc(&memory, capacity = bytes));
  }
  return memory;
}

struct Expert {
  const bf16* x;
  Weight gate, up, down;
  bf16* y;
  int tokens;
};

void launch_expert(const Expert& expert, const Plan& first, const Plan& second, cudaStream_t stream) {
  const int tokens = expert.tokens, pitch = round_up(tokens, first.tokens),
            token_blocks = ceil_div(tokens, kQuantiseTokens);
  // Quantised x is dead by the time that the quantised gated values take its place.
  const size_t values = size_t(pitch) * kIntermediate;
  bf16* gated = reinterpret_cast<bf16*>(scratch(2 * values * sizeof(bf16) + sizeof(Statistics)));
  bf16* quantised = gated + values;
  auto* statistics = reinterpret_cast<Statistics*>(quantised + values);
  const auto* x = reinterpret_cast<const uint4*>(expert.x);
  const Weight lower_down = {expert.down.codes + 8 * kIntermediate / 2,
                             expert.down.scales + 8 * kIntermediate / kScaleBlock, expert.down.scale};

  Launch{kSurveyBlocks, kSurveyThreads, 0, 1, false, stream}(survey, x, tokens * (kHidden / 8), statistics, expert.gate,
                                                             expert.up, options.fetch_gate);
  Launch{dim3(kHidden / 128, token_blocks), kQuantiseThreads, 0, 1, options.early, stream}(
      quantise<false>, x, reinterpret_cast<uint4*>(quantised), tokens, 0, statistics);
  launch_projection(
      true, quantised,
      {expert.gate, expert.up, gated, tokens, pitch, statistics, options.fetch_down ? expert.down : Weight{}}, first,
      stream);
  Launch{dim3(kIntermediate / 128, token_blocks), kQuantiseThreads, 0, 1, options.early, stream}(
      quantise<true>, reinterpret_cast<const uint4*>(gated), reinterpret_cast<uint4*>(quantised), tokens, pitch,
      statistics);
  launch_projection(false, quantised, {expert.down, lower_down, expert.y, tokens, 0, statistics, {}}, second, stream);
}

}  // namespace

extern "C" void run(const wf_call* call) {
  const wf_tensor* in = call->inputs;
  const auto weight = [&](int i) {
    return Weight{static_cast<const uint8_t*>(in[i].data), static_cast<const uint8_t*>(in[i + 1].data),
                  static_cast<const float*>(in[i + 2].data)};
  };
  require(in[0].shape[1] == kHidden && in[1].shape[0] == kIntermediate, "the expert must be 2048 x 5120");
  const int tokens = in[0].shape[0];
  if (tokens == 0) return;
  launch_expert({static_cast<const bf16*>(in[0].data), weight(1), weight(4), weight(7),
                 static_cast<bf16*>(call->outputs[0].data), tokens},
                choose_plan(true, tokens), choose_plan(false, tokens), static_cast<cudaStream_t>(call->stream));
}
