// y = x * weight^T in BF16, with the operands swapped: the weight's rows fill the tensor cores' fixed side, and the
// tokens their flexible one, so a tile is only as wide as the batch needs.
//
// `tiled` is persistent. One warp feeds a ring of stages by TMA while one or two warpgroups multiply with wgmma. A cost
// model picks the tile, and when even small tiles are too few for the card, a cluster splits K and adds up through
// distributed shared memory. For up to 16 tokens, `skinny` loads straight into mma.sync fragments, which starts sooner.
// An operand that passes through only once is marked to leave L2 first, so that it displaces nothing else.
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
  int splits;  // of K, over a cluster
  int slabs;   // of K in a stage
  int stages;
  int steps;  // stages that a block goes through for a tile
  int row_tiles, token_tiles;
  int band;    // token tiles that are walked together, to stay in L2
  int staged;  // whether results leave by TMA, behind the next tile's work
  uint64_t weight_policy, x_policy;

  __host__ __device__ int tiles() const { return row_tiles * token_tiles; }
  __host__ __device__ int groups() const { return ceil_div(rows, 64); }
  __host__ __device__ int stage_bytes() const { return slabs * (rows + tokens) * kRowBytes; }
  // wgmma always reads 64 rows, so the last stage may be overrun.
  int spare_bytes() const { return staged ? groups() * 2 * kChunkBytes : (groups() * 64 - rows) * kRowBytes; }
  int shared_bytes() const {
    const int inbox = splits > 1 ? inbox_bytes(tokens, groups() * 128, splits) : 0;
    return kBarrierBytes + std::max(stages * stage_bytes() + spare_bytes(), inbox);
  }

  // A tile's first weight row and first token.
  __device__ int2 corner(uint32_t tile) const {
    if (token_tiles == 1) return {int(tile) * rows, 0};
    const uint32_t band_start = token_tiles <= band ? 0 : tile / (band * row_tiles) * band;
    const uint32_t width = min(band, token_tiles - band_start), within = tile - band_start * row_tiles;
    return {int(within / width) * rows, int(band_start + within % width) * tokens};
  }
};

struct Shared {
  uint32_t base;
  __device__ uint32_t full(int stage) const { return base + stage * 8; }
  __device__ uint32_t empty(int stage) const { return full(kMostStages + stage); }
  __device__ uint32_t reduced() const { return empty(kMostStages); }
  __device__ uint32_t stage(const Plan& plan, int stage) const {
    return base + kBarrierBytes + stage * plan.stage_bytes();
  }
};

// The blocks of a cluster take the slabs of K in turn. Those past its end read as zeros.
__device__ inline void feed(Shared shared, const Plan& plan, const CUtensorMap& weight, const CUtensorMap& x) {
  Ring ring;
  for (int tile = blockIdx.y; tile < plan.tiles(); tile += gridDim.y) {
    const int2 corner = plan.corner(tile);
#pragma unroll 1
    for (int step = 0; step < plan.steps; ++step, ring.advance(plan.stages)) {
      const uint32_t full = shared.full(ring.stage), to = shared.stage(plan, ring.stage);
      const int slab = (step * plan.splits + blockIdx.x) * plan.slabs;
      barrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
      barrier_expect(full, plan.stage_bytes());
      load_tile(to, weight, corner.x, slab, full, plan.weight_policy);
      load_tile(to + plan.slabs * plan.rows * kRowBytes, x, corner.y, slab, full, plan.x_policy);
    }
  }
}

template <int kTokens>
__device__ inline void multiply(Sums& sums, Shared shared, const Plan& plan, int group, Ring& ring) {
  constexpr int kRowUnits = kRowBytes / 16;
  const bool signals = threadIdx.x % 32 == 0;
  int previous = 0;
#pragma unroll 1
  for (int step = 0; step < plan.steps; ++step, ring.advance(plan.stages)) {
    const uint32_t stage = tile_descriptor(shared.stage(plan, 0)) + ring.stage * (plan.stage_bytes() / 16);
    uint32_t a = stage + group * 64 * kRowUnits, b = stage + plan.slabs * plan.rows * kRowUnits;
    barrier_wait(shared.full(ring.stage), ring.parity);
    int slab = 0;
#pragma unroll 1
    do {
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kSlab / 16; ++i) {
        wgmma<kTokens>(sums, a + 2 * i, b + 2 * i, i > 0 || step + slab > 0);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (signals && slab == 0 && step > 0) barrier_arrive(shared.empty(previous));
      a += plan.rows * kRowUnits, b += kTokens * kRowUnits;
    } while (++slab < plan.slabs);
    previous = ring.stage;
  }
  wgmma_finish(sums);
  if (signals) barrier_arrive(shared.empty(previous));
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
    if (leader) store_tile(y, corner.y + token, corner.x / kSlab + group, buffer);
  }
}

template <int kTokens>
__global__ void __launch_bounds__(288, 1)
    tiled(const __grid_constant__ CUtensorMap weight, const __grid_constant__ CUtensorMap x,
          const __grid_constant__ CUtensorMap y, const Problem problem, const Plan plan) {
  extern __shared__ __align__(1024) char memory[];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, group = warp / 4;
  const Shared shared = {shared_address(memory)};
  if (warp == 0) {
    barrier_init(shared.full(lane), 1);
    barrier_init(shared.empty(lane), plan.groups() * 4);
    if (lane == 0) barrier_init(shared.reduced(), 1);
  } else if (warp == 1 && elected()) {
    prefetch_map(weight), prefetch_map(x);
  }
  publish_barriers();

  if (group == plan.groups()) {
    if (elected()) feed(shared, plan, weight, x);
    __syncwarp();
    if (plan.splits > 1) cluster_meet();
    return;
  }
  if (plan.staged && warp == 0 && elected()) prefetch_map(y);
  Sums sums;
  Ring ring;
  int turn = 0;
  for (int tile = blockIdx.y; tile < plan.tiles(); tile += gridDim.y) {
    const int2 corner = plan.corner(tile);
    multiply<kTokens>(sums, shared, plan, group, ring);
    const int columns = min(plan.rows, problem.n - corner.x) - warp * 16;
    bf16* out = problem.y + size_t(corner.y) * problem.n + corner.x + warp * 16;
    const auto emit = [&](int j, float4 total) {
      store_transposed(total, out + 8 * j * problem.n, problem.n, problem.m - corner.y - 8 * j, columns);
    };
    if (plan.splits > 1) {  // then a cluster has only one tile
      return reduce_in_cluster<kTokens>(sums, reinterpret_cast<float4*>(memory + kBarrierBytes), shared.reduced(),
                                        plan.groups() * 128, plan.splits, blockIdx.x, emit);
    }
    if constexpr (kTokens >= kChunkTokens) {
      if (plan.staged) {
        store_staged<kTokens>(sums, y, corner, group, shared.stage(plan, plan.stages) + group * 2 * kChunkBytes, turn);
        continue;
      }
    }
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j) emit(j, {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]});
  }
  wait_until_stores_have_read<0>();
}

struct Width {
  int tokens;
  void (*kernel)(CUtensorMap, CUtensorMap, CUtensorMap, Problem, Plan);
};

template <int... kTokens>
constexpr std::array<Width, sizeof...(kTokens)> widths() {
  return {Width{kTokens, tiled<kTokens>}...};
}

const auto kWidths =
    widths<8, 16, 24, 32, 40, 48, 64, 72, 80, 96, 104, 120, 128, 152, 160, 176, 200, 208, 232, 248, 256>();

// How many clusters of that size run at once, with a multiprocessor to each block.
int resident_clusters(int size) {
  static int counts[9] = {};
  if (counts[size] == 0)
    counts[size] = Launch{dim3(size), 288, kSharedBytes, size}.resident_clusters(kWidths[0].kernel);
  return counts[size];
}

void launch_tiled(const Problem& problem, const Plan& plan, cudaStream_t stream) {
  const int clusters = plan.splits > 1 ? plan.tiles() : std::min(plan.tiles(), resident_clusters(1));
  const Launch launch = {
      dim3(plan.splits, clusters), plan.groups() * 128 + 32, plan.shared_bytes(), plan.splits, false, stream};
  launch(std::ranges::find(kWidths, plan.tokens, &Width::tokens)->kernel,
         tile_map(problem.weight, problem.n, problem.k, plan.rows, plan.slabs),
         tile_map(problem.x, problem.m, problem.k, plan.tokens, plan.slabs),
         tile_map(problem.y, problem.m, problem.n, kChunkTokens, 1), problem, plan);
}

// ---- Choosing a plan

constexpr double kNever = 1e30;

Plan complete_plan(const Problem& problem, int tokens, int rows, int splits) {
  Plan plan = {tokens, rows, splits};
  plan.row_tiles = ceil_div(problem.n, rows), plan.token_tiles = ceil_div(problem.m, tokens);
  // A stage has a fixed cost, which small tiles must spread over more of K. Streaming also likes longer runs of a row.
  const bool streams = plan.row_tiles == 1 || plan.token_tiles == 1;
  plan.slabs = rows + tokens <= 80 ? 4 : tokens <= 48 || rows + tokens <= (streams ? 256 : 128) ? 2 : 1;
  plan.steps = ceil_div(problem.k, kSlab * plan.slabs * splits);
  plan.band = plan.token_tiles <= 12 ? 12 : 8;
  plan.staged = splits == 1 && tokens >= kChunkTokens && rows % 64 == 0;
  plan.stages = std::min(kMostStages, (kSharedBytes - kBarrierBytes - plan.spare_bytes()) / plan.stage_bytes());
  const bool weight_is_larger = problem.n >= problem.m;
  plan.weight_policy = weight_is_larger && plan.token_tiles <= plan.band ? kEvictFirst : kEvictNormal;
  plan.x_policy = !weight_is_larger && plan.tiles() <= resident_clusters(splits) ? kEvictFirst : kEvictNormal;
  return plan;
}

// In clock cycles, with constants fitted to a sweep of plans on an H100.
double estimate(const Problem& problem, const Plan& plan) {
  const int waves = ceil_div(plan.tiles(), resident_clusters(plan.splits));
  const bool split = plan.splits > 1;
  if (split && waves > 1) return kNever;
  const double multiplying = plan.groups() * std::max(2 * plan.tokens, 64 + plan.tokens) + 24;  // for a slab
  const double loading = (plan.rows + plan.tokens) * kRowBytes / 52.0;
  const double working = double(waves) * plan.steps * plan.slabs * std::max(multiplying, loading) * (split ? 1.6 : 1);
  const double streaming = 2.0 * problem.k * (problem.m + problem.n) / 1600;
  const double finishing = split ? 3900 + 15.0 * plan.groups() * plan.tokens : waves * (410 + 2.5 * plan.tokens);
  return std::max(working, streaming) + 0.15 * std::min(working, streaming) + finishing;
}

Plan choose_plan(const Problem& problem) {
  Plan best = {};
  double least = kNever;
  for (const Width& width : kWidths) {
    for (const int rows : {32, 64, 112, 128}) {
      for (int splits = 1; splits <= 8; ++splits) {
        const Plan plan = complete_plan(problem, width.tokens, rows, splits);
        const double cycles = estimate(problem, plan);
        if (cycles < least) least = cycles, best = plan;
      }
    }
  }
  return best;
}

// ---- The skinny kernel

constexpr int kLoads = 4;  // that a lane has in flight for each row

__device__ inline uint4 load_once(const bf16* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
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

// A block takes 16 weight rows and kGroups x 8 tokens, and its warps split K. The order of K within a product is free,
// so each lane takes 16 adjacent bytes of both operands. K must be a multiple of 32 * kLoads.
template <int kWarps, int kGroups>
__global__ void __launch_bounds__(kWarps * 32, 1) skinny(const Problem problem) {
  __shared__ float4 parts[kGroups][kWarps][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = blockIdx.x * 16, token = blockIdx.y * 8 * kGroups;
  const bf16* upper = problem.weight + size_t(row + lane / 4) * problem.k + lane % 4 * 8;
  const bf16* lower = upper + size_t(8) * problem.k;
  float4 sums[kGroups] = {};
#pragma unroll 1
  for (int k = warp * 32 * kLoads; k < problem.k; k += kWarps * 32 * kLoads) {
    uint4 a[kLoads], b[kLoads], x[kGroups][kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) a[i] = load_once(upper + k + 32 * i), b[i] = load_once(lower + k + 32 * i);
#pragma unroll
    for (int j = 0; j < kGroups; ++j) {
      const bf16* from =
          problem.x + size_t(min(token + 8 * j + lane / 4, problem.m - 1)) * problem.k + lane % 4 * 8 + k;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) x[j][i] = __ldca(reinterpret_cast<const uint4*>(from + 32 * i));
    }
    __syncwarp();  // keeps every load ahead of the first product
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (int j = 0; j < kGroups; ++j) {
        mma(sums[j], a[i].x, b[i].x, a[i].y, b[i].y, x[j][i].x, x[j][i].y);
        mma(sums[j], a[i].z, b[i].z, a[i].w, b[i].w, x[j][i].z, x[j][i].w);
      }
    }
  }
#pragma unroll
  for (int j = 0; j < kGroups; ++j) parts[j][warp][lane] = sums[j];
  __syncthreads();
  if (warp >= kGroups) return;
  float4 total = {};
#pragma unroll
  for (int from = 0; from < kWarps; ++from) total += parts[warp][from][lane];
  const int own = token + 8 * warp;
  store_transposed(total, problem.y + size_t(own) * problem.n + row, problem.n, problem.m - own, 16);
}

template <int kGroups>
void launch_skinny(const Problem& problem, cudaStream_t stream) {
  const dim3 grid(problem.n / 16, ceil_div(problem.m, 8 * kGroups));
  // Small blocks are best while they fill the card and all run at once.
  if (grid.x >= 256 && grid.x < 1024) {
    skinny<4, kGroups><<<grid, 4 * 32, 0, stream>>>(problem);
  } else {
    skinny<16, kGroups><<<grid, 16 * 32, 0, stream>>>(problem);
  }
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
  if (problem.k % (32 * kLoads) == 0) {
    const bool tiny = problem.n / 16 * int64_t(ceil_div(problem.m, 8)) <= 256;
    if (problem.m <= 8 || tiny) return launch_skinny<1>(problem, stream);
    if (problem.m <= 16) return launch_skinny<2>(problem, stream);
  }
  launch_tiled(problem, choose_plan(problem), stream);
}
