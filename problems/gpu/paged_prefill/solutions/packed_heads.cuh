// Paged causal prefill on Hopper's warp-group products.
// - The four query heads that share a key head are packed into the rows of a tile, so they share each gathered page.
// - A producer group gathers queries, keys and values into one ring of swizzled slots, in the order of their use.
// - Consumer groups take turns on the tensor cores, as in FlashAttention-3. Each runs a block's softmax beside the
//   previous block's product with the values, also from one tile to the next. As in FlashAttention-4, it rescales its
//   sums only when a maximum has grown by much.
// - Thread blocks are persistent, and work out their own tiles, dearest first, so nothing is planned on the host.
#pragma once

#include <cuda_runtime.h>
#include <warpforge.h>

#include <algorithm>
#include <cmath>

#include "hopper.cuh"

namespace packed_heads {

using namespace hopper;

constexpr uint32_t kAllLanes = ~0U;
constexpr int kKeyHeads = 8;
constexpr int kQueryHeads = 32;
constexpr int kHeadBytes = 256;
constexpr int kKeys = 128;           // in a block of keys or values
constexpr int kPanel = kKeys * 128;  // a slot is two panels, each 128 rows of 64 columns
constexpr int kWarpRows = 16 * 128;  // bytes of a panel that hold one consumer warp's queries
constexpr int kSlots = 7;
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

struct Shared {
  char slots[kSlots][2 * kPanel];
  Tile tiles[kMaxRounds + 1];
  uint64_t full[kSlots], empty[kSlots];
};

extern __shared__ __align__(1024) Shared shared[];

// A place in the ring. The producer and each consumer walk it in the same order.
struct Slot {
  uint32_t index = 0, lap = 0;

  __device__ uint32_t data() const { return address(shared->slots) + index * sizeof shared->slots[0]; }
  __device__ uint32_t full() const { return address(shared->full) + index * 8; }
  __device__ uint32_t empty() const { return address(shared->empty) + index * 8; }
  __device__ void await_full() const { wait(full(), lap); }
  __device__ void await_empty() const { wait(empty(), lap ^ 1); }
  __device__ void release() const {
    if (threadIdx.x % 32 == 0) arrive(empty());
  }

  __device__ Slot operator++(int) {
    const Slot before = *this;
    if (++index == kSlots) index = 0, lap ^= 1;
    return before;
  }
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

// Each warp fills 32 rows of a slot, four at a time, with eight lanes to a row.
template <int kTokens>
struct Producer {
  const Problem& p;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int own_row = warp * 32 + lane % 8 * 4 + lane / 8;  // whose source this thread finds
  Slot next;

  // Past the last key it is that key's page again, or -1 if the whole warp is past it.
  __device__ int page_of(const Tile& tile, int block) const {
    if (tile.tokens == 0 || block * kKeys + warp * 32 >= tile.keys) return -1;
    return __ldg(p.pages + (tile.kv_start + min(block * kKeys + own_row, tile.keys - 1)));
  }

  // `source` counts heads from the tensor's start, and is negative for zeros.
  __device__ void gather(const char* tensor, int source) {
    // All the addresses come first. Reusing one pair of registers would make each copy wait for the one before.
    const char *column = tensor + lane % 8 * 16, *from[8];
    asm("" : "+l"(column));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      from[i] = column + uint64_t{__shfl_sync(kAllLanes, uint32_t(source), i, 8)} * kHeadBytes;
      asm volatile("" : "+l"(from[i]));
    }
    const Slot slot = next++;
    const uint32_t to = slot.data() + swizzled(warp * 32 + lane / 8, lane % 8);
    slot.await_empty();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t place = (to ^ i % 2 * 64) + i * 4 * 128;
      copy_or_zero(place, from[i], source < 0);
      copy_or_zero(place + kPanel, from[i] + 128, source < 0);
    }
    arrive_when_copied(slot.full());
  }

  __device__ void gather_queries(const Tile& tile) {
    const int token = tile.q_end - min(kTokens - own_row / 4, int{tile.tokens});
    gather(p.q, warp * 8 < kTokens ? token * kQueryHeads + tile.head * 4 + own_row % 4 : -1);
  }

  // Blocks go from the diagonal to the first key, and values are needed one step after their keys.
  __device__ __forceinline__ void run() {
    const Tile* upcoming = shared->tiles;
    Tile tile = *upcoming++;
    if (tile.tokens == 0) return;
    int page = page_of(tile, tile.blocks() - 1), last_source = 0;
    for (bool started = false; tile.tokens > 0;) {
      gather_queries(tile);
      for (int block = tile.blocks() - 1; block >= 0; --block, started = true) {
        const int source = page * kKeyHeads + tile.head;
        if (block == 0) tile = *upcoming++;
        page = page_of(tile, (block == 0 ? tile.blocks() : block) - 1);
        gather(p.k, source);
        if (started) gather(p.v, last_source);
        last_source = source;
      }
    }
    gather(p.v, last_source);
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
};

// The running softmax of a thread's two rows. Four neighbouring lanes share a row.
struct Softmax {
  float top[2] = {-1e30F, -1e30F};  // scaled; finite, so that a row with no key gives no NaN
  float sum[2] = {0, 0};

  // Raises the tops if these scores need it. Returns whether earlier sums must then be multiplied by `shrink`.
  template <int kCount>
  __device__ __forceinline__ bool raise(const float (&s)[64], float scale, float (&shrink)[2]) {
    float high[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = s[2 * r], odd = s[2 * r + 1];
#pragma unroll
      for (int i = 4; i < kCount; i += 4) even = fmaxf(even, s[i + 2 * r]), odd = fmaxf(odd, s[i + 2 * r + 1]);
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
    return grown;
  }

  // Turns scores into weights.
  template <int kCount>
  __device__ __forceinline__ void weigh(float (&s)[64], float scale) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      s[i] = fast_exp2(fmaf(s[i], scale, -top[i / 2 % 2]));
      sum[i / 2 % 2] += s[i];
    }
  }
};

// A warp has 16 rows: four tokens of four heads. kCount is a thread's scores in a block: 64, or 32 if the block has at
// most half its keys.
template <int kGroups>
struct Consumer {
  static constexpr int kTokens = 16 * kGroups;

  const Problem& p;
  // The caller owns these: the compiler would keep one object of their joint size in local memory.
  float (&o)[64], (&s)[64];
  uint32_t (&weights)[8][4], (&queries)[8][4];
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32 - 4, 0), lane = threadIdx.x % 32;
  Slot next;
  Softmax softmax;
  int keys = 0;       // that the tile's last token sees, from the start of the block in `weights`
  bool first = true;  // that block is its tile's first, so it starts the sums
  bool half = false;  // it has at most half its keys

  __device__ void await_turn() const {
    if (kGroups > 1) asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4) : "memory");
  }

  __device__ void pass_turn() const {
    if (kGroups > 1) asm volatile("bar.arrive %0, 256;" ::"r"(2 - warp / 4) : "memory");
  }

  // This lane's address for moving columns 16 i to 16 i + 15 of the warp's rows as four 8 x 8 matrices.
  __device__ uint32_t fragment(Slot slot, int i) const {
    return slot.data() + warp * kWarpRows + (swizzled(lane % 16, lane / 16) ^ i % 4 * 32) + i / 4 * kPanel;
  }

  // Returns the tile's number of blocks.
  __device__ int begin(const Tile& tile, Slot slot) {
    slot.await_full();
#pragma unroll
    for (int i = 0; i < 8; ++i) load_matrices(queries[i], fragment(slot, i));
    __syncwarp();
    softmax = {};
    keys = tile.keys - (tile.blocks() - 1) * kKeys;
    return tile.blocks();
  }

  template <int kCount>
  __device__ __forceinline__ void start_scores(Slot slot) {
    const uint32_t block = describe(slot.data(), 16);
    begin_products();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t columns = block + (i / 4 * kPanel + i % 4 * 32) / 16;
      if constexpr (kCount == 32) {
        multiply_half(s, queries[i], columns, i > 0);
      } else {
        multiply<false>(s, queries[i], columns, i > 0);
      }
    }
    commit_products();
  }

  // Keys 16 kBegin to 16 kEnd - 1 of the block.
  template <int kBegin, int kEnd>
  __device__ __forceinline__ void start_values(Slot slot) {
    const uint32_t block = describe(slot.data(), kPanel);
    begin_products();
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) multiply<true>(o, weights[i], block + i * 16 * 128 / 16, !first || i > 0);
    commit_products();
  }

  __device__ __forceinline__ void start_all_values(Slot slot) {
    if (half) {
      start_values<0, 4>(slot);
    } else {
      start_values<0, 8>(slot);
    }
  }

  template <int kCount>
  __device__ __forceinline__ void mask() {
    if (keys - (kTokens - 1) >= kKeys) return;
    const int visible = keys - (kTokens - 1) + warp * 4 + lane / 16 - lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i / 4 * 8 + i % 2 - (i & 2) >= visible) s[i] = -INFINITY;  // the second row is two tokens later
    }
  }

  template <int kCount>
  __device__ void round_weights() {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) weights[i / 4][i % 4] = pack_bf16(s[2 * i], s[2 * i + 1]);
  }

  // Adds the weighted values of the block before to the sums, and meanwhile finds this block's weights.
  template <int kCount, bool kSameTile>
  __device__ __forceinline__ void step() {
    const Slot k = next++, v = next++;
    k.await_full();
    v.await_full();
    fence_proxies();  // one for both: between the products it would make ptxas serialise them
    await_turn();
    start_scores<kCount>(k);
    // A warp stalls until its products have begun, so half are held back, to be issued among the exponentials.
    if constexpr (kSameTile) {
      start_values<0, 4>(v);
    } else {
      start_all_values(v);
    }
    pass_turn();
    await_products<1, kCount>(s);
    k.release();
    mask<kCount>();
    float shrink[2];
    const bool grown = softmax.raise<kCount>(s, p.scale, shrink);
    if (kSameTile && !half) start_values<4, 8>(v);
    softmax.weigh<kCount>(s, p.scale);
    pin<kCount>(s);
    v.await_full();  // long since full: the loop keeps ptxas from moving the next wait above the softmax
    await_products<0>(o);
    v.release();
    if (kSameTile && grown) {
#pragma unroll
      for (int i = 0; i < 64; ++i) o[i] *= shrink[i / 2 % 2];
    }
    round_weights<kCount>();
    first = !kSameTile;
    half = kCount == 32;
  }

  // Normalises the warp's rows, and writes them through its part of a slot, so that each store covers whole lines.
  __device__ __forceinline__ void write(const Tile& tile, const Softmax& finished, Slot slot) {
    const int64_t first_row = int64_t{tile.q_end - kTokens + warp * 4} * kQueryHeads + tile.head * 4;
    const int absent = kTokens - tile.tokens - warp * 4;
    float inverse[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float sum = finished.sum[r] + __shfl_xor_sync(kAllLanes, finished.sum[r], 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      inverse[r] = sum > 0 ? __fdividef(1, sum) : 0;
      const int token = lane / 16 + 2 * r;
      if (lane % 4 == 0 && token >= absent) {
        p.lse[first_row + token * kQueryHeads + lane / 4 % 4] = finished.top[r] + __log2f(sum);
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
    const uint32_t from = slot.data() + warp * kWarpRows + swizzled(lane / 8, lane % 8);
    uint4 pieces[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) pieces[i] = load_shared((from ^ i / 2 % 2 * 64) + i / 2 * 512 + i % 2 * kPanel);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i / 2 >= absent) *reinterpret_cast<uint4*>(to + i / 2 * kQueryHeads * kHeadBytes + i % 2 * 128) = pieces[i];
    }
    __syncwarp();
  }

  // The very first block has no values to overlap with.
  __device__ __forceinline__ int start(const Tile& tile) {
    const Slot q = next++, k = next++;
    const int blocks = begin(tile, q);
    q.release();
    if (warp >= 4) pass_turn();
    k.await_full();
    fence_proxies();
    await_turn();
    start_scores<64>(k);
    pass_turn();
    await_products<0>(s);
    k.release();
    mask<64>();
    float shrink[2];
    softmax.raise<64>(s, p.scale, shrink);
    softmax.weigh<64>(s, p.scale);
    round_weights<64>();
    half = __any_sync(kAllLanes, keys <= kKeys / 2);  // a vote tells ptxas that branches on it are uniform
    return blocks;
  }

  __device__ __forceinline__ void run() {
    const Tile* tile = shared->tiles;
    if (tile->tokens == 0) return;
    for (int blocks = start(*tile);; ++tile) {
      while (--blocks > 0) {
        keys += kKeys;
        step<64, true>();
      }
      if (tile[1].tokens == 0) break;
      const Softmax finished = softmax;
      const Slot q = next++;
      blocks = begin(tile[1], q);
      if (__any_sync(kAllLanes, keys <= kKeys / 2)) {
        step<32, false>();
      } else {
        step<64, false>();
      }
      write(*tile, finished, q);
      q.release();
    }
    const Slot v = next++;
    v.await_full();
    fence_proxies();
    start_all_values(v);
    await_products<0>(o);
    next.await_empty();  // nothing more is gathered, so this slot stays free
    write(*tile, softmax, next);
    if (warp < 4) await_turn();  // takes the last turn that was passed
  }
};

// Tiles have 16 kGroups tokens.
template <int kGroups>
__global__ void __launch_bounds__(128 * (kGroups + 1), 1) prefill(const __grid_constant__ Problem p) {
  constexpr int kWarps = 4 * (kGroups + 1);
  if (threadIdx.x == 32 * kWarps - 1) {
#pragma unroll
    for (Slot slot; slot.lap == 0; slot++) {
      init_barrier(slot.full(), 128);
      init_barrier(slot.empty(), 4 * kGroups);
    }
  }
  // Tiles are dealt to the blocks back and forth, dearest first, which evens out their work with no counter.
  for (int round = threadIdx.x / 32; round <= p.rounds; round += kWarps) {
    const int seat = round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    const int item = (p.first_round + round) * gridDim.x + seat;
    const Tile tile = round < p.rounds ? find_tile<16 * kGroups>(p, item) : Tile{};
    if (threadIdx.x % 32 == 0) shared->tiles[round] = tile;
  }
  __syncthreads();
  if (threadIdx.x < 128) {
    if constexpr (kGroups > 1) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    Producer<16 * kGroups>{p}.run();
  } else {
    if constexpr (kGroups > 1) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    float o[64], s[64];
    uint32_t weights[8][4], queries[8][4];
    Consumer<kGroups>{p, o, s, weights, queries}.run();
  }
}

int multiprocessors() {
  int device = 0, count = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

template <int kGroups>
void launch(Problem p, cudaStream_t stream) {
  constexpr int kTokens = 16 * kGroups;
  const int most_tiles = (p.total_q + p.batch * (kTokens - 1)) / kTokens * kKeyHeads;
  const int blocks = std::min(most_tiles, multiprocessors()), rounds = (most_tiles + blocks - 1) / blocks;
  cudaFuncSetAttribute(prefill<kGroups>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
  for (; p.first_round < rounds; p.first_round += kMaxRounds) {
    p.rounds = std::min(kMaxRounds, rounds - p.first_round);
    prefill<kGroups><<<blocks, 128 * (kGroups + 1), sizeof(Shared), stream>>>(p);
  }
}

Problem problem_of(const wf_call* call) {
  const wf_tensor* in = call->inputs;
  return {.q = static_cast<const char*>(in[0].data),
          .k = static_cast<const char*>(in[1].data),
          .v = static_cast<const char*>(in[2].data),
          .q_starts = static_cast<const int*>(in[3].data),
          .kv_starts = static_cast<const int*>(in[4].data),
          .pages = static_cast<const int*>(in[5].data),
          .output = static_cast<char*>(call->outputs[0].data),
          .lse = static_cast<float*>(call->outputs[1].data),
          .scale = static_cast<float>(in[6].scalar * M_LOG2E),
          .batch = static_cast<int>(in[3].elements - 1),
          .total_q = static_cast<int>(in[0].shape[0]),
          .total_kv = static_cast<int>(in[5].elements)};
}

void run(const wf_call* call) {
  const Problem p = problem_of(call);
  const auto stream = static_cast<cudaStream_t>(call->stream);
  if (p.total_q == 0) return;
  // Until whole tiles would keep every multiprocessor busy, half tiles spread the work better.
  if (p.total_q / 32 * kKeyHeads < multiprocessors()) return launch<1>(p, stream);
  launch<2>(p, stream);
}

}  // namespace packed_heads
