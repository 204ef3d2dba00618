// y = x * weight^T in BF16, with the operands swapped: the weight's rows fill the tensor cores' fixed side, and the
// tokens their flexible one, so a tile is as wide as the batch needs.
//
// `tiled` is persistent. One warp feeds a ring of stages by TMA while warpgroups multiply with wgmma. Two blocks may
// share each tile of x by multicast, and when tiles are too few for the card, a cluster splits K and adds up through
// distributed shared memory. A cost model picks the plan. For a few tokens, `skinny` loads straight into mma.sync
// fragments instead, which starts sooner. Whatever is read once is marked to leave L2 first.
#include <warpforge.h>

#include <algorithm>
#include <array>

#include "hopper.h"

namespace {

using namespace hopper;

struct Problem {
  const bf16 *x, *weight;
  bf16* y;
  int m, n, k;
};

// ---- The tiled kernel

constexpr int kMostStages = 32;
constexpr int kBarrierBytes = 1024;
constexpr int kChunkTokens = 64;  // of one TMA store
constexpr int kChunkBytes = kChunkTokens * kRowBytes;

struct Plan {
  int tokens;  // of a tile
  int rows;    // of the weight in a tile: up to 64 for each warpgroup
  int pair;    // 2 if two blocks share their tile of x, else 1
  int splits;  // of K
  int stages;
  int staged;  // whether results leave by TMA, behind the next tile's work
  int band;    // token tiles that are walked together, to stay in L2
  uint64_t weight_policy, x_policy;
  int promotion = 2;

  __host__ __device__ int groups() const { return ceil_div(rows, 64); }
  __host__ __device__ int stage_bytes() const { return (rows + tokens) * kRowBytes; }
  __host__ __device__ int x_tile_rows() const { return round_up(tokens / pair, 8); }
  int cluster() const { return pair * splits; }
  int threads() const { return groups() * 128 + 32; }
  // wgmma always reads 64 rows, so the last stage may be overrun.
  int spare_bytes() const { return staged ? groups() * 2 * kChunkBytes : (groups() * 64 - rows) * kRowBytes; }
  int shared_bytes() const {
    const int inbox = splits > 1 ? inbox_bytes(tokens, groups() * 128, splits) : 0;
    return kBarrierBytes + std::max(stages * stage_bytes() + spare_bytes(), inbox);
  }
};

// One block's share of the work, and its shared memory.
struct Block {
  int row_tiles, token_tiles, first_tile, tile_step;
  int side, split, first_step, last_step;
  uint32_t base;

  __device__ Block(const Problem& problem, const Plan& plan, uint32_t shared) : base(shared) {
    row_tiles = ceil_div(problem.n, plan.rows * plan.pair);
    token_tiles = ceil_div(problem.m, plan.tokens);
    first_tile = blockIdx.y, tile_step = gridDim.y;
    side = blockIdx.x & (plan.pair - 1), split = blockIdx.x >> (plan.pair - 1);
    first_step = problem.k / kDepth * split / plan.splits;
    last_step = problem.k / kDepth * (split + 1) / plan.splits;
  }
  __device__ int tiles() const { return row_tiles * token_tiles; }
  __device__ uint32_t full(int stage) const { return base + stage * 8; }
  __device__ uint32_t empty(int stage) const { return full(kMostStages + stage); }
  __device__ uint32_t stage(const Plan& plan, int stage) const {
    return base + kBarrierBytes + stage * plan.stage_bytes();
  }

  // A tile's first weight row and first token.
  __device__ int2 corner(const Plan& plan, int tile) const {
    if (token_tiles == 1) return {(tile * plan.pair + side) * plan.rows, 0};
    const int band_start = tile / (plan.band * row_tiles) * plan.band;
    const int width = min(plan.band, token_tiles - band_start), within = tile - band_start * row_tiles;
    return {(within / width * plan.pair + side) * plan.rows, (band_start + within % width) * plan.tokens};
  }
};

__device__ inline void feed(const Block& block, const Plan& plan, const CUtensorMap& weight, const CUtensorMap& x) {
  const int bytes = (plan.rows + plan.pair * plan.x_tile_rows()) * kRowBytes;
  const int own_token = block.side * (plan.tokens - plan.x_tile_rows());  // the halves may overlap
  Ring ring;
  for (int tile = block.first_tile; tile < block.tiles(); tile += block.tile_step) {
    const int2 corner = block.corner(plan, tile);
#pragma unroll 1
    for (int step = block.first_step; step < block.last_step; ++step, ring.advance(plan.stages)) {
      const uint32_t full = block.full(ring.stage), to = block.stage(plan, ring.stage);
      const uint32_t x_to = to + (plan.rows + own_token) * kRowBytes;
      barrier_wait(block.empty(ring.stage), ring.parity ^ 1);
      barrier_expect(full, bytes);
      load_tile(to, weight, step * kDepth, corner.x, full, plan.weight_policy);
      if (plan.pair == 2) {
        multicast_tile(x_to, x, step * kDepth, corner.y + own_token, full, 3 << 2 * block.split);
      } else {
        load_tile(x_to, x, step * kDepth, corner.y, full, plan.x_policy);
      }
    }
  }
}

template <int kTokens>
__device__ inline void multiply(Sums& sums, const Block& block, const Plan& plan, int group, Ring& ring) {
  const int lane = threadIdx.x % 32;
  const uint32_t empty = in_block(block.empty(0), block.split * plan.pair + (lane & (plan.pair - 1)));
  int previous = 0;
#pragma unroll 1
  for (int step = block.first_step; step < block.last_step; ++step, ring.advance(plan.stages)) {
    const uint32_t stage = block.stage(plan, ring.stage);
    const uint64_t a = tile_descriptor(stage + group * 64 * kRowBytes),
                   b = tile_descriptor(stage + plan.rows * kRowBytes);
    barrier_wait(block.full(ring.stage), ring.parity);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kDepth / 16; ++i) wgmma<kTokens>(sums, a + 2 * i, b + 2 * i, i > 0 || step > block.first_step);
    wgmma_commit();
    wgmma_wait<1>();
    if (step > block.first_step && lane < plan.pair) barrier_arrive(empty + previous * 8);
    previous = ring.stage;
  }
  wgmma_finish(sums);
  if (lane < plan.pair) barrier_arrive(empty + previous * 8);
}

// A warpgroup transposes its sums into two alternating buffers. The last chunk is moved back to end with the tile.
template <int kTokens>
__device__ inline void store_staged(const Sums& sums, const CUtensorMap& y, int2 corner, int group, uint32_t buffers,
                                    int& turn) {
  const int lane = threadIdx.x % 32, piece = threadIdx.x / 32 % 4 * 2 + lane / 8 % 2;
  const uint32_t offset = (lane / 16 * 8 + lane % 8) * kRowBytes + (piece ^ lane % 8) * 16;
  const bool leader = threadIdx.x % 128 == 0;
#pragma unroll
  for (int chunk = 0; chunk < ceil_div(kTokens, kChunkTokens); ++chunk, turn ^= 1) {
    const int token = min(chunk * kChunkTokens, kTokens - kChunkTokens);
    const uint32_t buffer = buffers + turn * kChunkBytes;
    if (leader) wait_until_stores_have_read<1>();
    warpgroup_sync(group);
#pragma unroll
    for (int i = 0; i < kChunkTokens; i += 16) {
      const float* s = sums + (token + i) / 2;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(buffer + offset +
                                                                                                  i * kRowBytes),
                   "r"(pack(s[0], s[1])), "r"(pack(s[2], s[3])), "r"(pack(s[4], s[5])), "r"(pack(s[6], s[7]))
                   : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    warpgroup_sync(group);
    if (leader) store_tile(y, corner.x + group * 64, corner.y + token, buffer);
  }
}

template <int kTokens>
__global__ void __launch_bounds__(288, 1)
    tiled(const __grid_constant__ CUtensorMap weight, const __grid_constant__ CUtensorMap x,
          const __grid_constant__ CUtensorMap y, const Problem problem, const Plan plan) {
  extern __shared__ __align__(1024) char shared[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, group = warp / 4;
  const bool feeds = group == plan.groups();
  if (feeds && elected()) prefetch_map(weight), prefetch_map(x);
  const Block block(problem, plan, shared_address(shared));
  if (warp == 0) {
    barrier_init(block.full(lane), 1);
    barrier_init(block.empty(lane), plan.groups() * 4 * plan.pair);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  if (plan.pair == 2) cluster_meet();

  if (feeds) {
    if (elected()) feed(block, plan, weight, x);
    __syncwarp();
    if (plan.splits > 1) return stand_by_for_reduction();
  } else {
    Sums sums;
    Ring ring;
    int turn = 0;
    for (int tile = block.first_tile; tile < block.tiles(); tile += block.tile_step) {
      const int2 corner = block.corner(plan, tile);
      multiply<kTokens>(sums, block, plan, group, ring);
      const int columns = min(plan.rows, problem.n - corner.x) - warp * 16;
      bf16* out = problem.y + size_t(corner.y) * problem.n + corner.x + warp * 16;
      const auto emit = [&](int j, float4 total) {
        store_transposed(total, out + 8 * j * problem.n, problem.n, problem.m - corner.y - 8 * j, columns);
      };
      if (plan.splits > 1) {  // then a cluster has only one tile
        return reduce_in_cluster<kTokens>(sums, reinterpret_cast<float4*>(shared + kBarrierBytes), plan.groups() * 128,
                                          plan.splits, block.split, block.side, plan.pair, emit);
      }
      if constexpr (kTokens >= kChunkTokens) {
        if (plan.staged) {
          store_staged<kTokens>(sums, y, corner, group, block.stage(plan, plan.stages) + group * 2 * kChunkBytes, turn);
          continue;
        }
      }
#pragma unroll
      for (int j = 0; j < kTokens / 8; ++j) emit(j, {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]});
    }
    wait_until_stores_have_read<0>();
  }
  if (plan.pair == 2) cluster_meet();  // the other block may still signal this one's barriers
}

struct Width {
  int tokens;
  void (*kernel)(CUtensorMap, CUtensorMap, CUtensorMap, Problem, Plan);
};

template <int... kTokens>
constexpr std::array<Width, sizeof...(kTokens)> widths() {
  return {Width{kTokens, tiled<kTokens>}...};
}

#ifndef WIDTHS
#define WIDTHS 8, 16, 24, 32, 40, 48, 64, 72, 80, 96, 104, 120, 128, 152, 160, 176, 200, 208, 232, 248, 256
#endif
const auto kWidths = widths<WIDTHS>();

// How many clusters of that size run at once, with a multiprocessor to each block.
int resident_clusters(int size) {
  static int counts[9] = {};
  if (counts[size] == 0)
    counts[size] = Launch{dim3(size), 288, kSharedBytes, size}.resident_clusters(kWidths[0].kernel);
  return counts[size];
}

int tile_count(const Problem& problem, const Plan& plan) {
  return ceil_div(problem.n, plan.rows * plan.pair) * ceil_div(problem.m, plan.tokens);
}

void launch_tiled(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  const int tiles = tile_count(problem, plan);
  const int clusters = plan.splits > 1 ? tiles : std::min(tiles, resident_clusters(plan.pair));
  const Launch launch = {
      dim3(plan.cluster(), clusters), plan.threads(), plan.shared_bytes(), plan.cluster(), false, stream};
  launch(std::ranges::find(kWidths, plan.tokens, &Width::tokens)->kernel,
         tile_map(problem.weight, problem.n, problem.k, plan.rows, plan.promotion),
         tile_map(problem.x, problem.m, problem.k, plan.x_tile_rows(), plan.promotion),
         tile_map(problem.y, problem.m, problem.n, kChunkTokens), problem, plan);
}

// ---- Choosing a plan

Plan complete_plan(const Problem& problem, int tokens, int rows, int pair, int splits) {
  Plan plan = {tokens, rows, pair, splits};
  plan.staged = splits == 1 && tokens >= kChunkTokens && rows % 64 == 0;
  plan.stages = std::min(kMostStages, (kSharedBytes - kBarrierBytes - plan.spare_bytes()) / plan.stage_bytes());
  plan.band = ceil_div(problem.m, tokens) <= 12 ? 12 : 8;
  plan.weight_policy = problem.m <= tokens ? kEvictFirst : kEvictNormal;
  plan.x_policy = problem.n <= rows ? kEvictFirst : kEvictNormal;
  return plan;
}

// In clock cycles.
double estimate(const Problem& problem, const Plan& plan) {
  const int tiles = tile_count(problem, plan), waves = ceil_div(tiles, resident_clusters(plan.cluster()));
  if (plan.splits > 1 && waves > 1) return 1e30;
  const double steps = waves * ceil_div(problem.k / kDepth, plan.splits);
  const double multiplying =
      plan.groups() * std::max(2.0 * plan.tokens, 64.0 + plan.tokens) + (plan.groups() == 1 ? 40 : 0);
  const double loading = (plan.rows + plan.tokens / plan.pair) * kRowBytes / 36.0;
  const double streaming = 2.0 * problem.k * (problem.m + problem.n) / 1600;
  const double working = steps * std::max(multiplying, loading);
  const double finishing =
      plan.splits > 1 ? 800 + plan.groups() * plan.tokens * 10.0 : waves * (300 + plan.tokens * 4.0);
  return std::max(working, streaming) + 0.1 * std::min(steps * loading, streaming) + finishing + 300 * plan.pair;
}

Plan choose_plan(const Problem& problem) {
  Plan best = {};
  double least = 1e30;
  for (const Width& width : kWidths) {
    for (const int rows : {64, 128}) {
      for (int pair = 1; pair <= 2; ++pair) {
        for (int splits = 1; splits * pair <= 8 && splits <= problem.k / kDepth; ++splits) {
          const Plan plan = complete_plan(problem, width.tokens, rows, pair, splits);
          const double cycles = estimate(problem, plan);
          if (cycles < least) least = cycles, best = plan;
        }
      }
    }
  }
  return best;
}

// ---- The skinny kernel

template <int kHint>
__device__ inline uint4 load_once(const bf16* from) {
  uint4 v;
  if (kHint == 0)
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from));
  if (kHint == 1)
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from), "l"(kEvictFirst));
  if (kHint == 2)
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(from), "l"(kEvictFirst));
  return v;
}

__device__ inline void mma(float4& sums, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// A block takes 16 weight rows and 8 tokens, and its warps split K. The order of K within a product is free, so each
// lane takes 16 adjacent bytes of both operands. K must be a multiple of 32 * kLoads.
template <int kWarps, int kLoads, int kHint>
__global__ void __launch_bounds__(kWarps * 32, 1) skinny(const Problem problem) {
  __shared__ float4 parts[kWarps][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = blockIdx.x * 16, token = blockIdx.y * 8;
  const bf16* upper = problem.weight + size_t(row + lane / 4) * problem.k + lane % 4 * 8;
  const bf16* lower = upper + size_t(8) * problem.k;
  const bf16* x = problem.x + size_t(min(token + lane / 4, problem.m - 1)) * problem.k + lane % 4 * 8;
  float4 sums = {};
#pragma unroll 1
  for (int k = warp * 32 * kLoads; k < problem.k; k += kWarps * 32 * kLoads) {
    uint4 a[kLoads], b[kLoads], c[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      a[i] = load_once<kHint>(upper + k + 32 * i), b[i] = load_once<kHint>(lower + k + 32 * i);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) c[i] = __ldca(reinterpret_cast<const uint4*>(x + k + 32 * i));
    __syncwarp();  // keeps every load ahead of the first product
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      mma(sums, a[i].x, b[i].x, a[i].y, b[i].y, c[i].x, c[i].y);
      mma(sums, a[i].z, b[i].z, a[i].w, b[i].w, c[i].z, c[i].w);
    }
  }
  parts[warp][lane] = sums;
  __syncthreads();
  if (warp > 0) return;
#pragma unroll
  for (int from = 1; from < kWarps; ++from) {
    const float4 part = parts[from][lane];
    sums = {sums.x + part.x, sums.y + part.y, sums.z + part.z, sums.w + part.w};
  }
  store_transposed(sums, problem.y + size_t(token) * problem.n + row, problem.n, problem.m - token, 16);
}

template <int kWarps, int kLoads, int kHint>
void launch_skinny(const Problem& problem, cudaStream_t stream) {
  skinny<kWarps, kLoads, kHint><<<dim3(problem.n / 16, ceil_div(problem.m, 8)), kWarps * 32, 0, stream>>>(problem);
}

}  // namespace

extern "C" void run(const wf_call* call) {
  const wf_tensor &x = call->inputs[0], &weight = call->inputs[1];
  const Problem problem = {static_cast<const bf16*>(x.data),
                           static_cast<const bf16*>(weight.data),
                           static_cast<bf16*>(call->outputs[0].data),
                           int(x.shape[0]),
                           int(weight.shape[0]),
                           int(x.shape[1])};
  const auto stream = static_cast<cudaStream_t>(call->stream);
  require(problem.n % 64 == 0 && problem.k % 64 == 0 && problem.k > 0, "N and K must be multiples of 64");
  if (problem.m == 0 || problem.n == 0) return;
  const bool few = problem.m <= 8 || problem.n / 16 * int64_t(ceil_div(problem.m, 8)) <= 256;
  if (few && problem.k % 128 == 0) return launch_skinny<8, 4, 1>(problem, stream);
  launch_tiled(problem, choose_plan(problem), stream);
}
