// An NVFP4 gated expert on BF16 tensor cores, whose weights are never written out wide.
//
// The weights are wgmma's register operand: TMA brings the packed codes, and each thread widens its own exactly, four
// instructions to a pair, while the previous products run. The order of K is free, so the activations are stored in
// the order in which the codes unpack most cheaply. A thread holds a channel's gate row and its up row, so SiLU, the
// product and the tensor's largest value cost no pass of their own. An activation finds its E2M1 threshold bucket by a
// floating-point addition instead of seven comparisons. Each of the four kernels starts while the one before it ends.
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

constexpr int kXWarps = 16, kGatedWarps = 4;  // in a block that quantises x, or the gated values
constexpr int kMostXBlocks = kXWarps * 32;

// The blocks that quantise x each post their largest size, with the sign bit to say that it is there. A later kernel
// clears the posts for the next call.
__device__ uint32_t x_posts[kMostXBlocks];
__device__ float gated_largest, x_scale, gated_scale;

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

// What a warp quantises at once: 8 tokens by 128 columns. Lane 4t + c holds scale blocks 2c and 2c + 1 of token t.
struct Patch {
  uint4 pieces[4];
  __device__ float largest(int block) const {
    return fmaxf(largest_of(pieces[2 * block]), largest_of(pieces[2 * block + 1]));
  }
};

__device__ inline float tensor_scale_for(float largest) { return fmaxf(largest * float(1.0 / (6 * 448)), 1e-30f); }

// E2M1's thresholds (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5; ties to even) are those of rounding to one fraction bit,
// which adding 1.5 * 2^22 times the value's power of two does.
__device__ inline float nearest_e2m1(float value) {
  const float power = fmaxf(__uint_as_float(__float_as_uint(value) & 0x7f800000), 1.f);
  return __fmaf_rn(power, -0x1.8p22f, __fmaf_rn(power, 0x1.8p22f, value));
}

// Eight values, as the pairs (i, i + 4) that `widen` makes of a word of codes.
__device__ inline void quantise_eight(uint4 values, float inverse, __nv_bfloat162 scale, uint32_t (&pairs)[4]) {
  const uint32_t words[] = {values.x, values.y, values.z, values.w};
  const auto rounded = [&](int i) {
    return nearest_e2m1(__fmul_rn(__uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16), inverse));
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t pair = pack(rounded(i), rounded(i + 4));
    asm("min.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(pack(6, 6)));
    pairs[i] = as_bits(__hmul2(as_pair(pair), scale));
  }
}

// Writes codes times block scales at `corner`, in the order of the weights' fragments: value 8j + i + 4e of block
// 2c + s goes to column 64s + 32j + 8i + 2c + e.
template <int kWarps>
__device__ inline void quantise(const Patch& patch, float tensor_scale, bf16* corner, int stride) {
  __shared__ uint4 of_warps[kWarps][8][17];
  uint4(&rows)[8][17] = of_warps[threadIdx.x / 32];
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    const float scale = float(__nv_fp8_e4m3(patch.largest(block) * __frcp_rn(6 * tensor_scale)));
    const float inverse = scale > 0 ? __frcp_rn(scale * tensor_scale) : 0;
#pragma unroll
    for (int piece = 2 * block; piece < 2 * block + 2; ++piece) {
      uint32_t pairs[4];
      quantise_eight(patch.pieces[piece], inverse, __float2bfloat162_rn(scale), pairs);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       uint32_t(__cvta_generic_to_shared(&rows[lane % 8][4 * piece + lane / 8]))),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    reinterpret_cast<uint4*>(corner + (i + lane / 16) * stride)[lane % 16] = rows[i + lane / 16][lane % 16];
  }
  __syncwarp();
}

__device__ inline float block_largest(float size, float (&of_warps)[kXWarps]) {
  of_warps[threadIdx.x / 32] = warp_largest(size);
  __syncthreads();
  return warp_largest(of_warps[threadIdx.x % kXWarps]);
}

// Every block must be resident, since all wait for the largest value. The second reading of x mostly hits L1.
__global__ void __launch_bounds__(kXWarps * 32, 1) quantise_x(const bf16* x, bf16* to, int tokens) {
  __shared__ float of_warps[2][kXWarps];
  const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * gridDim.x + blockIdx.x;
  const int patches = ceil_div(tokens, 8) * (kHidden / 128), stride = gridDim.x * kXWarps;
  const auto load = [&](int patch) {
    const int token = min(patch / (kHidden / 128) * 8 + lane / 4, tokens - 1);
    const auto* from =
        reinterpret_cast<const uint4*>(x + size_t(token) * kHidden + patch % (kHidden / 128) * 128) + lane % 4 * 4;
    return Patch{__ldca(from), __ldca(from + 1), __ldca(from + 2), __ldca(from + 3)};
  };
  volatile uint32_t* posts = x_posts;
  uint32_t post = threadIdx.x < gridDim.x ? posts[threadIdx.x] : 1u << 31;  // also brings the posts into L2
  float largest = 0;
  for (int patch = first; patch < patches; patch += 2 * stride) {
    const Patch one = load(patch), other = load(patch + stride < patches ? patch + stride : patch);
    largest = fmaxf(largest, fmaxf(fmaxf(one.largest(0), one.largest(1)), fmaxf(other.largest(0), other.largest(1))));
  }
  largest = block_largest(largest, of_warps[0]);
  if (threadIdx.x == 0) posts[blockIdx.x] = __float_as_uint(largest) | 1u << 31;
  let_next_kernel_start();  // only now, so that its weights do not compete with x
  while (post == 0) post = posts[threadIdx.x];
  const float scale = tensor_scale_for(block_largest(fabsf(__uint_as_float(post)), of_warps[1]));
  if (blockIdx.x + threadIdx.x == 0) x_scale = scale, gated_largest = 0;
  for (int patch = first; patch < patches; patch += stride) {
    quantise<kXWarps>(load(patch), scale,
                      to + size_t(patch / (kHidden / 128) * 8) * kHidden + patch % (kHidden / 128) * 128, kHidden);
  }
}

// In place, and the last tokens first, while they are still in L2. Each patch comes transposed: its row b holds scale
// block b of the 8 tokens, as [2 halves][8 tokens][8 values].
__global__ void __launch_bounds__(kGatedWarps * 32, 12) quantise_gated(bf16* gated, int patches) {
  let_next_kernel_start();
  const int lane = threadIdx.x % 32, patch = patches - 1 - (blockIdx.x * kGatedWarps + threadIdx.x / 32);
  bf16* corner =
      gated + size_t(patch / (kIntermediate / 128) * 8) * kIntermediate + patch % (kIntermediate / 128) * 128;
  const auto* from = reinterpret_cast<const uint4*>(corner + lane % 4 * 2 * kIntermediate) + lane / 4;
  wait_for_previous_kernel();
  const Patch values = {__ldcg(from), __ldcg(from + 8), __ldcg(from + kIntermediate / 8),
                        __ldcg(from + kIntermediate / 8 + 8)};
  const float scale = tensor_scale_for(__ldcg(&gated_largest));
  quantise<kGatedWarps>(values, scale, corner, kIntermediate);
  if (blockIdx.x == 0) {
    for (int i = threadIdx.x; i < kMostXBlocks; i += kGatedWarps * 32) x_posts[i] = 0;
    gated_scale = scale;
  }
}

// ---- The projections

constexpr int kThreads = 384;  // two warpgroups that multiply 64 weight rows each, and one that feeds them
constexpr int kMostStages = 16, kBarrierBytes = 1024;
constexpr float kWidenedUnit = 256;  // `widen` gives weights this many times too small
constexpr int kBatch = 2;            // products that are issued together

// A stage covers 128 of K. It holds the codes of 128 weight rows, their block scales, and two slabs of activations.
// TMA moves no less than 16 bytes of a row, so a stage also gets its neighbour's scales.
constexpr int kStep = 2 * kSlab, kCodeRow = kStep / 2, kScaleRow = 16;
constexpr int kScalesAt = 128 * kCodeRow, kWeightBytes = kScalesAt + 128 * kScaleRow;
__host__ __device__ constexpr int stage_bytes(int tokens) { return kWeightBytes + 2 * tokens * kRowBytes; }

struct Plan {
  int tokens;  // of a tile
  int splits;  // of K, over a cluster
  int stages;
};

// A tile has 64 rows each of the two sources gate and up, or 128 of down.
struct Projection {
  CUtensorMap x, codes[2], scales[2];
  const float* scale[2];
  bf16* out;
  int tokens;
};

// One block's share of the work, and its shared memory.
template <bool kGated>
struct Block {
  static constexpr int kSteps = (kGated ? kHidden : kIntermediate) / kStep;
  static constexpr int kRows = kGated ? 64 : 128, kRowTiles = (kGated ? kIntermediate : kHidden) / kRows;
  int first_step, last_step, tiles;
  uint32_t base;

  __device__ Block(int token_tiles, int splits, uint32_t shared)
      : first_step(kSteps * blockIdx.x / splits),
        last_step(kSteps * (blockIdx.x + 1) / splits),
        tiles(kRowTiles * token_tiles),
        base(shared) {}
  __device__ uint32_t full(int stage) const { return base + stage * 8; }
  __device__ uint32_t empty(int stage) const { return full(kMostStages + stage); }
  __device__ uint32_t reduced() const { return empty(kMostStages); }
  __device__ int token_tile(uint32_t tile) const { return tile / kRowTiles; }
  __device__ int row(uint32_t tile) const { return tile % kRowTiles * kRows; }

  // Calls load(tile, step, stage's address, stage's barrier) for every stage to fill, once it is free.
  template <class Load>
  __device__ void feed(const Plan& plan, int bytes, Load load) const {
    Ring ring;
    for (int tile = blockIdx.y; tile < tiles; tile += gridDim.y) {
#pragma unroll 1
      for (int step = first_step; step < last_step; ++step, ring.advance(plan.stages)) {
        barrier_wait(empty(ring.stage), ring.parity ^ 1);
        barrier_expect(full(ring.stage), bytes);
        load(tile, step, base + kBarrierBytes + ring.stage * stage_bytes(plan.tokens), full(ring.stage));
      }
    }
  }
};

// The weights do not depend on the previous kernel, and so start at once.
template <bool kGated>
__device__ inline void feed_weights(const Block<kGated>& block, const Projection& job, const Plan& plan) {
  for (int source = 0; source < 2; ++source) prefetch_map(job.codes[source]), prefetch_map(job.scales[source]);
  block.feed(plan, kWeightBytes, [&](int tile, int step, uint32_t stage, uint32_t full) {
#pragma unroll
    for (int source = 0; source < (kGated ? 2 : 1); ++source) {
      load_tile(stage + source * 64 * kCodeRow, job.codes[source], block.row(tile), step, full, kEvictNormal);
      load_tile(stage + kScalesAt + source * 64 * kScaleRow, job.scales[source], block.row(tile), step / 2, full,
                kEvictNormal);
    }
  });
}

template <bool kGated>
__device__ inline void feed_activations(const Block<kGated>& block, const Projection& job, const Plan& plan) {
  prefetch_map(job.x);
  wait_for_previous_kernel();
  block.feed(plan, 2 * plan.tokens * kRowBytes, [&](int tile, int step, uint32_t stage, uint32_t full) {
    load_tile(stage + kWeightBytes, job.x, block.token_tile(tile) * plan.tokens, 2 * step, full, kEvictNormal);
  });
}

// A thread's share of one weight row in a stage: two scale blocks.
struct Packed {
  uint32_t words[4];
  __nv_bfloat162 scales;

  __device__ Packed(uint32_t codes_at, uint32_t scales_at) {
    uint16_t bytes;
    asm volatile("ld.shared.u16 %0, [%1];" : "=h"(bytes) : "r"(scales_at) : "memory");
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(codes_at)
                 : "memory");
    const float2 both = __half22float2(__nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3));
    scales = as_pair(pack(both.x * 0x1p118f, both.y * 0x1p118f));
  }

  // One multiplication puts a code's sign on BF16's, and its other bits across the end of the exponent. That reads as
  // the code's value times 2^-126, subnormals included, which is why the scales are raised as far as they can bear.
  __device__ void widen(int product, uint32_t& first, uint32_t& second) const {
    const __nv_bfloat162 scale = product < 4 ? __low2bfloat162(scales) : __high2bfloat162(scales);
    const uint32_t word = words[product / 2] >> product % 2 * 8;
    first = as_bits(__hmul2(as_pair((word & 0x000f000f) * 0x1040 & 0x81c081c0), scale));
    second = as_bits(__hmul2(as_pair((word & 0x00f000f0) * 0x104 & 0x81c081c0), scale));
  }
};

template <int kTokens, bool kGated>
__device__ inline void multiply(Sums& sums, const Block<kGated>& block, int stages, Ring& ring) {
  constexpr int kInFlight = 4, kSlabUnits = kTokens * kRowBytes / 16, kRowGap = kGated ? 64 : 8;
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * (kGated ? 8 : 16) + lane / 4;
  const uint32_t codes = block.base + kBarrierBytes + row * kCodeRow + lane % 4 * 16;
  const uint32_t scales = block.base + kBarrierBytes + kScalesAt + row * kScaleRow + lane % 4 * 2;
  const uint32_t activations = tile_descriptor(block.base + kBarrierBytes + kWeightBytes);
  int previous = 0;
#pragma unroll 1
  for (int step = block.first_step; step < block.last_step; ++step, ring.advance(stages)) {
    const bool begun = step > block.first_step;
    const uint32_t offset = ring.stage * stage_bytes(kTokens), own_scales = scales + offset + step % 2 * 8;
    const uint32_t b = activations + ring.stage * (stage_bytes(kTokens) / 16);
    barrier_wait(block.full(ring.stage), ring.parity);
    const Packed upper(codes + offset, own_scales);
    const Packed lower(codes + offset + kRowGap * kCodeRow, own_scales + kRowGap * kScaleRow);
    // Orders these loads before the TMA that refills the stage once it is released.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#pragma unroll
    for (int product = 0; product < kStep / 16; product += kBatch) {
      uint32_t a[kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        upper.widen(product + i, a[i][0], a[i][2]);
        lower.widen(product + i, a[i][1], a[i][3]);
      }
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        wgmma<kTokens>(sums, a[i], b + product / 4 * kSlabUnits + (product + i) % 4 * 2, begun || product + i > 0);
      }
      wgmma_commit();
      wgmma_wait<kInFlight / kBatch>();
      if (product + kBatch == kInFlight && lane == 0 && begun) barrier_arrive(block.empty(previous));
    }
    previous = ring.stage;
  }
  wgmma_finish(sums);
  if (lane == 0) barrier_arrive(block.empty(previous));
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
    const float2 gate = scaled(sums[4 * j], sums[4 * j + 1], gate_scale);
    const float2 up = scaled(sums[4 * j + 2], sums[4 * j + 3], up_scale);
    const uint32_t pair = pack(silu(gate.x) * up.x, silu(gate.y) * up.y);
    largest = __hmax2(largest, __habs2(as_pair(pair)));
    to[j * 8 * kIntermediate / 2] = transpose_8x8(pair);
  }
}

template <int kTokens, bool kGated>
__device__ inline void compute(const Block<kGated>& block, const Projection& job, const Plan& plan, float4* inbox) {
  const float upper = __ldca(job.scale[0]), lower = __ldca(job.scale[1]);
  wait_for_previous_kernel();
  const float scale = __ldcg(kGated ? &x_scale : &gated_scale) * kWidenedUnit;
  __nv_bfloat162 largest = as_pair(0);
  Sums sums;
  Ring ring;
  for (int tile = blockIdx.y; tile < block.tiles; tile += gridDim.y) {
    multiply<kTokens>(sums, block, plan.stages, ring);
    const int row = block.row(tile) + threadIdx.x / 32 * (block.kRows / 8), token = block.token_tile(tile) * kTokens;
    if constexpr (kGated) {  // in the layout that quantise_gated reads
      bf16* piece = job.out + size_t(token + row % 128 / 16) * kIntermediate + row / 128 * 128 + row % 16 * 8;
      uint32_t* to = reinterpret_cast<uint32_t*>(piece) + threadIdx.x % 32;
      store_gated<kTokens>(sums, scale * upper, scale * lower, to, largest);
    } else {
      const auto emit = [&](int j, float4 total) {
        const float2 left = scaled(total.x, total.y, scale * upper), right = scaled(total.z, total.w, scale * upper);
        store_transposed({left.x, left.y, right.x, right.y}, job.out + size_t(token + 8 * j) * kHidden + row, kHidden,
                         job.tokens - token - 8 * j, 16);
      };
      if (plan.splits > 1) {  // then a cluster has only one tile
        return reduce_in_cluster<kTokens>(sums, inbox, block.reduced(), 256, plan.splits, blockIdx.x, emit);
      }
#pragma unroll
      for (int j = 0; j < kTokens / 8; ++j) emit(j, {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]});
    }
  }
  if constexpr (kGated) {
    const float size = warp_largest(__bfloat162float(__hmax(largest.x, largest.y)));
    if (threadIdx.x % 32 == 0) atomicMax(reinterpret_cast<int*>(&gated_largest), __float_as_int(size));
  }
}

template <int kTokens, bool kGated>
__global__ void __launch_bounds__(kThreads, 1) project(const __grid_constant__ Projection job, const Plan plan) {
  extern __shared__ __align__(1024) char shared[];
  let_next_kernel_start();
  const Block<kGated> block(ceil_div(job.tokens, kTokens), plan.splits, shared_address(shared));
  if (threadIdx.x < kMostStages) {
    barrier_init(block.full(threadIdx.x), 2);
    barrier_init(block.empty(threadIdx.x), 8);
    if (threadIdx.x == 0) barrier_init(block.reduced(), 1);
  }
  publish_barriers();
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= 8) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 8 && elected()) feed_weights(block, job, plan);
    if (warp == 9 && elected()) feed_activations(block, job, plan);
    __syncwarp();
    if (plan.splits > 1) cluster_meet();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    compute<kTokens>(block, job, plan, reinterpret_cast<float4*>(shared + kBarrierBytes));
  }
}

// ---- Plans and launches

struct Width {
  int tokens;
  void (*kernels[2])(Projection, Plan);  // down, then gate and up
};

template <int... kTokens>
constexpr std::array<Width, sizeof...(kTokens)> widths() {
  return {Width{kTokens, {project<kTokens, false>, project<kTokens, true>}}...};
}

const auto kWidths = widths<64, 96, 128, 160, 192, 208, 248, 256>();

// How many clusters of that size run at once.
int resident_clusters(int size) {
  static int counts[9] = {};
  if (counts[size] == 0)
    counts[size] = Launch{dim3(size), kThreads, kSharedBytes, size}.resident_clusters(kWidths[0].kernels[0]);
  return counts[size];
}

int tile_count(bool gated, int tokens, const Plan& plan) {
  return (gated ? Block<true>::kRowTiles : Block<false>::kRowTiles) * ceil_div(tokens, plan.tokens);
}

constexpr double kNever = 1e30;

// In clock cycles, with constants read from a sweep of plans on an H100. Narrow tiles wait for the widening.
double estimate(bool gated, int tokens, const Plan& plan) {
  const int waves = ceil_div(tile_count(gated, tokens, plan), resident_clusters(plan.splits));
  if (plan.splits > 1 && (waves > 1 || gated)) return kNever;
  const int steps = ceil_div(gated ? Block<true>::kSteps : Block<false>::kSteps, plan.splits);
  const double step = std::max(8 * plan.tokens + 60, 6 * plan.tokens + 300);
  return waves * (steps * step + 300 + 8 * plan.tokens) + (plan.splits > 1 ? 1000 + 16 * plan.tokens : 0);
}

Plan choose_plan(bool gated, int tokens) {
  Plan best = {};
  double least = kNever;
  for (const Width& width : kWidths) {
    for (int splits = 1; splits <= 5; ++splits) {
      const Plan plan = {width.tokens, splits,
                         std::min(kMostStages, (kSharedBytes - kBarrierBytes) / stage_bytes(width.tokens))};
      const double cycles = estimate(gated, tokens, plan);
      if (cycles < least) least = cycles, best = plan;
    }
  }
  return best;
}

void launch_projection(bool gated, const bf16* x, const std::array<Weight, 2>& sources, bf16* out, int tokens,
                       const Plan& plan, cudaStream_t stream) {
  const int rows = gated ? kIntermediate : kHidden, columns = gated ? kHidden : kIntermediate,
            tile_rows = gated ? 64 : 128;
  Projection job = {.x = tile_map(x, tokens, columns, plan.tokens, 2), .out = out, .tokens = tokens};
  for (int i = 0; i < 2; ++i) {
    job.codes[i] = byte_map(sources[i].codes, rows, columns / 2, kCodeRow, tile_rows, 1);
    job.scales[i] = byte_map(sources[i].scales, rows, columns / kScaleBlock, kScaleRow, tile_rows, 1);
    job.scale[i] = sources[i].scale;
  }
  const int tiles = tile_count(gated, tokens, plan);
  const int clusters = plan.splits > 1 ? tiles : std::min(tiles, resident_clusters(1));
  const int inbox = plan.splits > 1 ? inbox_bytes(plan.tokens, 256, plan.splits) : 0;
  const int bytes = kBarrierBytes + std::max(plan.stages * stage_bytes(plan.tokens), inbox);
  Launch{dim3(plan.splits, clusters), kThreads, bytes, plan.splits, true, stream}(
      std::ranges::find(kWidths, plan.tokens, &Width::tokens)->kernels[gated], job, plan);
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

}  // namespace

extern "C" void run(const wf_call* call) {
  const wf_tensor* in = call->inputs;
  const auto weight = [&](int i) {
    return Weight{static_cast<const uint8_t*>(in[i].data), static_cast<const uint8_t*>(in[i + 1].data),
                  static_cast<const float*>(in[i + 2].data)};
  };
  const Weight gate = weight(1), up = weight(4), down = weight(7);
  const auto stream = static_cast<cudaStream_t>(call->stream);
  require(in[0].shape[1] == kHidden && in[1].shape[0] == kIntermediate, "the expert must be 2048 x 5120");
  const int tokens = in[0].shape[0], token_groups = ceil_div(tokens, 8);
  if (tokens == 0) return;

  const Plan first = choose_plan(true, tokens), second = choose_plan(false, tokens);
  const size_t padded = round_up(tokens, first.tokens);
  bf16* x = reinterpret_cast<bf16*>(scratch(padded * (kHidden + kIntermediate) * sizeof(bf16)));
  bf16* gated = x + padded * kHidden;
  const int x_blocks = std::min({2 * token_groups, resident_clusters(1), kMostXBlocks});
  const int patches = token_groups * (kIntermediate / 128);

  Launch{dim3(x_blocks), kXWarps * 32, 0, 1, false, stream}(quantise_x, static_cast<const bf16*>(in[0].data), x,
                                                            tokens);
  launch_projection(true, x, {gate, up}, gated, tokens, first, stream);
  Launch{dim3(patches / kGatedWarps), kGatedWarps * 32, 0, 1, true, stream}(quantise_gated, gated, patches);
  launch_projection(false, gated, {down, down}, static_cast<bf16*>(call->outputs[0].data), tokens, second, stream);
}
