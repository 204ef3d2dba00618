// Paged causal prefill on warp-group products. The four query heads that share a key head are packed into the rows of
// one tile. A producer group gathers pages into swizzled shared memory, and consumer groups multiply.
#include <cuda_runtime.h>
#include <warpforge.h>

#include <algorithm>
#include <cmath>

#include "hopper.cuh"

namespace {

using namespace hopper;

constexpr uint32_t kAllLanes = ~0U;
constexpr int kKeyHeads = 8;
constexpr int kQueryHeads = 32;
constexpr int kHeadBytes = 256;
constexpr int kKeys = 128;           // in a block of keys or values
constexpr int kPanel = kKeys * 128;  // a block is two panels of 64 columns
constexpr int kBlock = 2 * kPanel;
constexpr int kWarpPanel = 16 * 128;  // a warp's rows in one panel of queries
constexpr int kGroupPanel = 4 * kWarpPanel;
constexpr int kMaxRounds = 128;  // tiles that a thread block takes in one launch
constexpr float kHeadroom = 8;   // weights may reach 2^8 before the sums are rescaled

struct Problem {
  const char *q, *k, *v;
  const int *q_starts, *kv_starts, *pages;
  char* output;
  float* lse;
  float scale;  // to base 2
  int batch, total_q, total_kv;
  int first_round, rounds;
};

// Consecutive tokens under one key head. Tiles are cut from a sequence's end, so the short one is the cheapest.
struct alignas(16) Tile {
  int q_end;
  short tokens;  // 0 ends the list
  short head;
  int kv_start;
  int keys;  // that the last token sees

  __device__ int blocks() const { return max(1, (keys + kKeys - 1) / kKeys); }
};

template <int kGroupCount, bool kOverlapped, bool kTurns, bool kFenced = false, bool kLate = true>
struct Shape {
  static constexpr int kGroups = kGroupCount;
  static constexpr bool kOverlap = kOverlapped;
  static constexpr bool kTakeTurns = kTurns;
  static constexpr bool kFence = kFenced;
  static constexpr bool kLateWait = kLate;
  static constexpr int kTokens = 16 * kGroups;
  static constexpr int kThreads = 128 * (kGroups + 1);
  static constexpr int kQuerySlots = kOverlap ? 1 : 2;
  static constexpr int kQueryBytes = kGroups * 2 * kGroupPanel;
  // Offsets in shared memory.
  static constexpr int kK = 0, kV = 2 * kBlock, kQ = 4 * kBlock;
  static constexpr int kTiles = kQ + 2 * kQueryBytes;
  static constexpr int kBarriers = kTiles + (kMaxRounds + 1) * sizeof(Tile);
  static constexpr int kBytes = kBarriers + 3 * 32;
};

// Slots that the producer fills and the consumers empty, in turn.
template <int kSlots>
struct Ring {
  uint32_t barriers;

  __device__ static int slot(uint32_t n) { return n % kSlots; }
  __device__ uint32_t full(uint32_t n) const { return barriers + 8 * slot(n); }
  __device__ uint32_t empty(uint32_t n) const { return full(n) + 16; }
  __device__ void await_empty(uint32_t n) const { wait(empty(n), (n / kSlots & 1) ^ 1); }
  __device__ void await_full(uint32_t n) const { wait(full(n), n / kSlots & 1); }
  __device__ void release(uint32_t n) const {
    if (threadIdx.x % 32 == 0) arrive(empty(n));
  }
};

extern __shared__ __align__(1024) char shared[];

template <class S>
struct Stage {
  uint32_t base = __cvta_generic_to_shared(shared);
  Ring<2> k{base + S::kBarriers}, v{base + S::kBarriers + 32};
  Ring<S::kQuerySlots> q{base + S::kBarriers + 64};

  __device__ Tile& tile(int round) const { return reinterpret_cast<Tile*>(shared + S::kTiles)[round]; }
};

// The tile of this rank, when each 32 sequences' tiles are sorted by falling cost. A whole warp calls it.
template <int kTokens>
__device__ Tile find_tile(const Problem& p, int item) {
  int rank = item / kKeyHeads;
  const auto cut = [&](int q_end, int queries, int kv_start, int keys, int from_end) {
    const int after = from_end * kTokens;
    return Tile{q_end - after, short(max(0, min(kTokens, queries - after))), short(item % kKeyHeads), kv_start,
                keys - after};
  };
  if (p.batch == 1) return cut(p.total_q, p.total_q, 0, p.total_kv, rank);
  const int lane = threadIdx.x % 32;
  for (int first = 0; first < p.batch; first += 32) {
    const int begin = min(first + lane, p.batch), end = min(begin + 1, p.batch);
    const int q_end = p.q_starts[end], queries = q_end - p.q_starts[begin];
    const int kv_start = p.kv_starts[begin], keys = p.kv_starts[end] - kv_start;
    const int tiles = (queries + kTokens - 1) / kTokens, top = keys / kTokens;  // costs are top, top - 1, ...
    const int total = __reduce_add_sync(kAllLanes, tiles);
    if (rank >= total) {
      rank -= total;
      continue;
    }
    const auto dearer = [&](int cost) { return __reduce_add_sync(kAllLanes, max(0, min(tiles, top - cost))); };
    int cost = __reduce_min_sync(kAllLanes, top - tiles);
    for (int high = __reduce_max_sync(kAllLanes, top); cost < high;) {
      const int middle = (cost + high) >> 1;
      if (dearer(middle) <= rank) {
        high = middle;
      } else {
        cost = middle + 1;
      }
    }
    const bool tied = top >= cost && top - cost < tiles;
    const int place = dearer(cost) + __popc(__ballot_sync(kAllLanes, tied) & ((1U << lane) - 1));
    const int owner = __ffs(__ballot_sync(kAllLanes, tied && place == rank)) - 1;
    const auto owners = [&](int value) { return __shfl_sync(kAllLanes, value, owner); };
    return cut(owners(q_end), owners(queries), owners(kv_start), owners(keys), owners(top) - cost);
  }
  return {};
}

// Where 16-byte piece 0 to 7 of a row lies in a swizzled panel.
__device__ uint32_t swizzled(int row, int piece) { return row * 128 + (piece ^ row % 8) * 16; }

template <class S>
struct Producer : Stage<S> {
  const Problem& p;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;

  __device__ explicit Producer(const Problem& problem) : p(problem) {}

  // Each thread looks up one key of the block, as a row of the cache. It is negative past the last key.
  __device__ int look_up(const Tile& tile, int block) const {
    const int key = block * kKeys + threadIdx.x;
    return block >= 0 && key < tile.keys ? __ldg(p.pages + tile.kv_start + key) : -1;
  }

  __device__ void gather(const Ring<2>& ring, uint32_t n, int offset, const char* cache, int head, int page) const {
    const uint32_t to = this->base + offset + ring.slot(n) * kBlock + swizzled(warp * 32 + lane / 8, lane % 8);
    const char* from = cache + head * kHeadBytes + lane % 8 * 16;
    ring.await_empty(n);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int its_page = __shfl_sync(kAllLanes, page, i * 4 + lane / 8);
      const char* row = from + int64_t{its_page} * (kKeyHeads * kHeadBytes);
      const uint32_t place = (to ^ i % 2 * 64) + i * 4 * 128;
      copy_or_zero(place, row, its_page < 0);
      copy_or_zero(place + kPanel, row + 128, its_page < 0);
    }
    arrive_when_copied(ring.full(n));
  }

  __device__ void load_queries(const Tile& tile, int round) const {
    const uint32_t to = this->base + S::kQ + this->q.slot(round) * S::kQueryBytes + swizzled(threadIdx.x / 8, lane % 8);
    const int64_t row = int64_t{tile.q_end - S::kTokens + warp} * kQueryHeads + tile.head * 4 + lane / 8;
    const char* from = p.q + row * kHeadBytes + lane % 8 * 16;
    this->q.await_empty(round);
#pragma unroll
    for (int i = 0; i < S::kTokens / 4; ++i) {
      const bool absent = i * 4 + warp < S::kTokens - tile.tokens;
      const uint32_t place = to + i / 4 * 2 * kGroupPanel + i % 4 * kWarpPanel;
      copy_or_zero(place, from + i * 4 * kQueryHeads * kHeadBytes, absent);
      copy_or_zero(place + kGroupPanel, from + i * 4 * kQueryHeads * kHeadBytes + 128, absent);
    }
    arrive_when_copied(this->q.full(round));
  }

  __device__ __forceinline__ void run() const {
    uint32_t n = 0;
    int last_page = 0, last_head = 0;
    for (int round = 0;; ++round) {
      const Tile tile = this->tile(round);
      if (tile.tokens == 0) break;
      int page = look_up(tile, tile.blocks() - 1);
      load_queries(tile, round);
      for (int block = tile.blocks() - 1; block >= 0; --block, ++n) {
        const int next_page = look_up(tile, block - 1);
        gather(this->k, n, S::kK, p.k, tile.head, page);
        if constexpr (S::kOverlap) {  // values are needed one step after their keys
          if (n > 0) gather(this->v, n - 1, S::kV, p.v, last_head, last_page);
          last_page = page;
          last_head = tile.head;
        } else {
          gather(this->v, n, S::kV, p.v, tile.head, page);
        }
        page = next_page;
      }
    }
    if (S::kOverlap && n > 0) gather(this->v, n - 1, S::kV, p.v, last_head, last_page);
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
};

// The running softmax of a thread's two rows. Four neighbouring lanes share a row.
struct Softmax {
  float top[2] = {-1e30F, -1e30F};  // scaled; finite, so that a row with no key gives no NaN
  float sum[2] = {0, 0};

  // Turns scores into weights. Returns whether earlier sums must be multiplied by `shrink`.
  __device__ __forceinline__ bool weigh(float (&s)[64], float scale, float (&shrink)[2]) {
    float high[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = s[2 * r], odd = s[2 * r + 1];
#pragma unroll
      for (int i = 4; i < 64; i += 4) even = fmaxf(even, s[i + 2 * r]), odd = fmaxf(odd, s[i + 2 * r + 1]);
      high[r] = fmaxf(even, odd) * scale;
    }
    const bool grown = __any_sync(kAllLanes, high[0] > top[0] + kHeadroom || high[1] > top[1] + kHeadroom);
    if (grown) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        high[r] = fmaxf(high[r], __shfl_xor_sync(kAllLanes, high[r], 1));
        high[r] = fmaxf(fmaxf(high[r], top[r]), __shfl_xor_sync(kAllLanes, high[r], 2));
        shrink[r] = fast_exp2(top[r] - high[r]);
        sum[r] *= shrink[r];
        top[r] = high[r];
      }
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      s[i] = fast_exp2(fmaf(s[i], scale, -top[i / 2 % 2]));
      sum[i / 2 % 2] += s[i];
    }
    return grown;
  }
};

template <class S>
struct Consumer : Stage<S> {
  const Problem& p;
  // The caller owns these: the compiler would keep one object of their joint size in local memory.
  float (&o)[64], (&s)[64];
  uint32_t (&weights)[8][4], (&queries)[8][4];
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32 - 4, 0), lane = threadIdx.x % 32;
  const int group = warp / 4;

  __device__ uint32_t own_rows(int slot) const {
    return this->base + S::kQ + slot * S::kQueryBytes + group * 2 * kGroupPanel + warp % 4 * kWarpPanel;
  }

  // This lane's address for moving columns 16 i to 16 i + 15 of the warp's rows as four 8 x 8 matrices.
  __device__ uint32_t fragment(int slot, int i) const {
    return (own_rows(slot) + swizzled(lane % 16, lane / 16) ^ i % 4 * 32) + i / 4 * kGroupPanel;
  }

  __device__ void take_queries(int round) {
    this->q.await_full(round);
#pragma unroll
    for (int i = 0; i < 8; ++i) load_matrices(queries[i], fragment(0, i));
    __syncwarp();
    this->q.release(round);
  }

  __device__ void await_turn() const {
    if (S::kTakeTurns) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
  }

  __device__ void pass_turn() const {
    if (S::kTakeTurns) asm volatile("bar.arrive %0, 256;" ::"r"(group + 1 == S::kGroups ? 1 : group + 2) : "memory");
  }

  __device__ __forceinline__ void start_scores(uint32_t n, int round) {
    this->k.await_full(n);
    if (S::kFence) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    await_turn();
    const uint32_t keys = describe(this->base + S::kK + n % 2 * kBlock, 16);
    const uint32_t rows = describe(this->base + S::kQ + round % 2 * S::kQueryBytes + group * 2 * kGroupPanel, 16);
    begin_products();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t b = keys + (i / 4 * kPanel + i % 4 * 32) / 16;
      if constexpr (S::kOverlap) {
        multiply<false>(s, queries[i], b, i > 0);
      } else {
        multiply(s, rows + (i / 4 * kGroupPanel + i % 4 * 32) / 16, b, i > 0);
      }
    }
    commit_products();
  }

  __device__ __forceinline__ void start_values(uint32_t n, bool add) {
    this->v.await_full(n);
    if (S::kFence) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    const uint32_t values = describe(this->base + S::kV + n % 2 * kBlock, kPanel);
    begin_products();
#pragma unroll
    for (int i = 0; i < 8; ++i) multiply<true>(o, weights[i], values + i * 16 * 128 / 16, add || i > 0);
    commit_products();
  }

  // `keys` of this block are visible to the tile's last token.
  __device__ __forceinline__ void mask(int keys) {
    if (keys - (S::kTokens - 1) >= kKeys) return;
    const int visible = keys - (S::kTokens - 1) + warp * 4 + lane / 16 - lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      if (i / 4 * 8 + i % 2 - (i & 2) >= visible) s[i] = -INFINITY;  // the second row is two tokens later
    }
  }

  __device__ void round_weights() {
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i / 4][i % 4] = pack_bf16(s[2 * i], s[2 * i + 1]);
  }

  __device__ void rescale(const float (&shrink)[2]) {
#pragma unroll
    for (int i = 0; i < 64; ++i) o[i] *= shrink[i / 2 % 2];
  }

  // Normalises the warp's rows, and writes them through shared memory so that each store covers whole lines.
  __device__ __forceinline__ void write(int round, const Softmax& softmax, int slot) {
    const Tile tile = this->tile(round);
    const int64_t first_row = int64_t{tile.q_end - S::kTokens + warp * 4} * kQueryHeads + tile.head * 4;
    const int absent = S::kTokens - tile.tokens - warp * 4;
    float inverse[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float sum = softmax.sum[r] + __shfl_xor_sync(kAllLanes, softmax.sum[r], 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      inverse[r] = sum > 0 ? __fdividef(1, sum) : 0;
      const int token = lane / 16 + 2 * r;
      if (lane % 4 == 0 && token >= absent) {
        p.lse[first_row + token * kQueryHeads + lane / 4 % 4] = softmax.top[r] + __log2f(sum);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint32_t pairs[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        pairs[j] = pack_bf16(o[8 * i + 2 * j] * inverse[j % 2], o[8 * i + 2 * j + 1] * inverse[j % 2]);
      }
      store_matrices(fragment(slot, i), pairs);
    }
    __syncwarp();
    char* to = p.output + (first_row + lane / 8) * kHeadBytes + lane % 8 * 16;
    const uint32_t from = own_rows(slot) + swizzled(lane / 8, lane % 8);
    uint4 pieces[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) pieces[i] = load_shared((from ^ i / 2 % 2 * 64) + i / 2 * 512 + i % 2 * kGroupPanel);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i / 2 >= absent) *reinterpret_cast<uint4*>(to + i / 2 * kQueryHeads * kHeadBytes + i % 2 * 128) = pieces[i];
    }
    __syncwarp();
  }

  // One product at a time: the other groups keep the tensor cores busy during this one's softmax.
  __device__ __forceinline__ void run_plain() {
    uint32_t n = 0;
    for (int round = 0; this->tile(round).tokens > 0; ++round) {
      const int keys = this->tile(round).keys, first = this->tile(round).blocks() - 1;
      Softmax softmax;
      this->q.await_full(round);
      for (int block = first; block >= 0; --block, ++n) {
        start_scores(n, round);
        pass_turn();
        await_products<0>(s);
        this->k.release(n);
        mask(keys - block * kKeys);
        float shrink[2];
        if (softmax.weigh(s, p.scale, shrink) && block != first) rescale(shrink);
        round_weights();
        start_values(n, block != first);
        await_products<0>(o);
        this->v.release(n);
      }
      write(round, softmax, round % 2);
      this->q.release(round);
    }
  }

  // Block n's scores and softmax run beside block n - 1's product with the values, across tiles too.
  __device__ __forceinline__ bool step(uint32_t n, int keys, bool add, Softmax& softmax, float (&shrink)[2]) {
    start_scores(n, 0);
    start_values(n - 1, add);
    pass_turn();
    await_products<1>(s);
    this->k.release(n);
    mask(keys);
    const bool grown = softmax.weigh(s, p.scale, shrink);
    if (S::kLateWait) {
      pin(s);
      this->v.await_full(n - 1);  // long since full: the loop keeps ptxas from moving the next wait above the softmax
    }
    await_products<0>(o);
    this->v.release(n - 1);
    return grown;
  }

  __device__ __forceinline__ void run_overlapped() {
    if (this->tile(0).tokens == 0) return;
    Softmax softmax;
    float shrink[2];
    int block = this->tile(0).blocks() - 1, keys = this->tile(0).keys - block * kKeys;
    take_queries(0);
    start_scores(0, 0);
    pass_turn();
    await_products<0>(s);
    this->k.release(0);
    mask(keys);
    softmax.weigh(s, p.scale, shrink);
    round_weights();
    uint32_t n = 1;
    for (int round = 0;; ++round) {
      bool add = false;
      for (; block > 0; --block, add = true) {
        keys += kKeys;
        if (step(n++, keys, add, softmax, shrink)) rescale(shrink);
        round_weights();
      }
      const Tile next = this->tile(round + 1);
      if (next.tokens == 0) {
        start_values(n - 1, add);
        await_products<0>(o);
        write(round, softmax, 1);
        return;
      }
      block = next.blocks() - 1;
      keys = next.keys - block * kKeys;
      take_queries(round + 1);
      const Softmax finished = softmax;
      softmax = {};
      step(n++, keys, add, softmax, shrink);
      round_weights();
      write(round, finished, 1);
    }
  }

  __device__ __forceinline__ void run() {
    if (group == S::kGroups - 1) pass_turn();
    if constexpr (S::kOverlap) {
      run_overlapped();
    } else {
      run_plain();
    }
    if (group == 0) await_turn();
  }
};

template <class S>
__global__ void __launch_bounds__(S::kThreads, 1) prefill(const __grid_constant__ Problem p) {
  const Stage<S> stage;
  if (threadIdx.x == S::kThreads - 1) {
#pragma unroll
    for (int i = 0; i < 12; ++i) init_barrier(stage.k.barriers + 8 * i, i % 4 < 2 ? 128 : 4 * S::kGroups);
  }
  // Tiles are dealt to the blocks back and forth, dearest first, which evens out their work with no counter.
  for (int round = threadIdx.x / 32; round <= p.rounds; round += S::kThreads / 32) {
    const int seat = round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    const Tile tile = round < p.rounds ? find_tile<S::kTokens>(p, (p.first_round + round) * gridDim.x + seat) : Tile{};
    if (threadIdx.x % 32 == 0) stage.tile(round) = tile;
  }
  __syncthreads();
  if (threadIdx.x < 128) {
    if constexpr (S::kGroups > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::kGroups == 2 ? 40 : 32));
    Producer<S>(p).run();
  } else {
    if constexpr (S::kGroups > 1)
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kGroups == 2 ? 232 : 160));
    float o[64], s[64];
    uint32_t weights[8][4], queries[8][4];
    Consumer<S>{{}, p, o, s, weights, queries}.run();
  }
}

int multiprocessors() {
  int device = 0, count = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

template <class S>
void launch(const wf_call* call) {
  const wf_tensor* in = call->inputs;
  Problem p = {static_cast<const char*>(in[0].data),       static_cast<const char*>(in[1].data),
               static_cast<const char*>(in[2].data),       static_cast<const int*>(in[3].data),
               static_cast<const int*>(in[4].data),        static_cast<const int*>(in[5].data),
               static_cast<char*>(call->outputs[0].data),  static_cast<float*>(call->outputs[1].data),
               static_cast<float>(in[6].scalar * M_LOG2E), static_cast<int>(in[3].elements - 1),
               static_cast<int>(in[0].shape[0]),           static_cast<int>(in[5].elements)};
  if (p.total_q == 0) return;
  const int most_tiles = (p.total_q + p.batch * (S::kTokens - 1)) / S::kTokens * kKeyHeads;
  const int blocks = std::min(most_tiles, multiprocessors()), rounds = (most_tiles + blocks - 1) / blocks;
  cudaFuncSetAttribute(prefill<S>, cudaFuncAttributeMaxDynamicSharedMemorySize, S::kBytes);
  for (; p.first_round < rounds; p.first_round += kMaxRounds) {
    p.rounds = std::min(kMaxRounds, rounds - p.first_round);
    prefill<S><<<blocks, S::kThreads, S::kBytes, static_cast<cudaStream_t>(call->stream)>>>(p);
  }
}

}  // namespace

extern "C" void run(const wf_call* call) {
  if (call->inputs[0].shape[0] <= 256) return launch<Shape<1, true, false>>(call);
  launch<Shape<2, true, true>>(call);
}
