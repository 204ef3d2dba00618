// Hopper's asynchronous instructions as functions, and the host calls that go with them.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "wgmma.h"

namespace hopper {

using bf16 = __nv_bfloat16;

constexpr int kDepth = 64;      // columns of a tile in shared memory: one span of the 128-byte swizzle
constexpr int kRowBytes = 128;  // of such a tile
constexpr int kSharedBytes = 227 * 1024;
constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;  // L2 policies

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Barriers and clusters. Shared memory is named by 32-bit addresses throughout.

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ inline uint32_t in_block(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ inline void barrier_arrive(uint32_t cluster_barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_barrier) : "memory");
}

__device__ inline void barrier_wait(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred done; .reg .u32 start, now;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@done bra end; mov.u32 start, %%clock;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@done bra end; mov.u32 now, %%clock; sub.u32 now, now, start; setp.lt.u32 done, now, 1000000000;\n"
      "@done bra again; trap; end: }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// True in one lane of the warp. Unlike a test of the lane, it lets the compiler use uniform registers.
__device__ inline bool elected() {
  int chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// Orders no memory, and so does not wait for earlier stores.
__device__ inline void cluster_meet() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

__device__ inline void warpgroup_sync(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

// A position in a ring of stages.
struct Ring {
  int stage = 0, parity = 0;
  __device__ void advance(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// The tensor memory accelerator.

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void load_tile(uint32_t to, const CUtensorMap& map, int column, int row, uint32_t barrier,
                                 uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ inline void multicast_tile(uint32_t to, const CUtensorMap& map, int column, int row, uint32_t barrier,
                                      uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"(blocks)
      : "memory");
}

__device__ inline void store_tile(const CUtensorMap& map, int column, int row, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(from)
      : "memory");
}

template <int kPending>
__device__ inline void wait_until_stores_have_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Writing sums out, transposed: a product's rows are the output's columns.

__device__ inline uint32_t pack(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline uint32_t transpose_8x8(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// A warp stores its 16 x 8 sums at `corner`, one whole sector to each output row, within the given counts.
__device__ inline void store_transposed(float4 sums, bf16* corner, int stride, int rows, int columns) {
  const int lane = threadIdx.x % 32, row = lane / 4, column = lane % 2 * 8 + (lane & 2) * 2;
  const uint32_t left = transpose_8x8(pack(sums.x, sums.y)), right = transpose_8x8(pack(sums.z, sums.w));
  const uint32_t other = __shfl_xor_sync(~0u, lane % 2 ? left : right, 1);
  if (row < rows && column < columns) {
    *reinterpret_cast<uint2*>(corner + row * stride + column) = lane % 2 ? uint2{other, right} : uint2{left, other};
  }
}

// Adds up the sums of the `splits` blocks whose ranks are `first_rank` plus multiples of `rank_step`, through the
// shared memory at `inbox`. Each block ends with every splits-th group j of 8 columns, and calls emit(j, total).
// The cluster's other threads must call stand_by_for_reduction().
template <int kColumns, class Emit>
__device__ inline void reduce_in_cluster(const Sums& sums, float4* inbox, int threads, int splits, int split,
                                         int first_rank, int rank_step, Emit emit) {
  cluster_meet();  // the inboxes overlay the stages
  uint32_t slot = shared_address(inbox + split * threads + threadIdx.x);
  int owner = 0;
#pragma unroll
  for (int j = 0; j < kColumns / 8; ++j) {
    asm volatile(
        "st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(in_block(slot, first_rank + owner * rank_step)),
        "f"(sums[4 * j]), "f"(sums[4 * j + 1]), "f"(sums[4 * j + 2]), "f"(sums[4 * j + 3])
        : "memory");
    if (++owner == splits) owner = 0, slot += splits * threads * sizeof(float4);
  }
  cluster_sync();
#pragma unroll 2
  for (int j = split; j < kColumns / 8; j += splits) {
    float4 total = {};
    for (int from = 0; from < splits; ++from) {
      const float4 part = inbox[(j - split + from) * threads + threadIdx.x];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    emit(j, total);
  }
}

__device__ inline void stand_by_for_reduction() {
  cluster_meet();
  cluster_meet();
}

constexpr int inbox_bytes(int columns, int threads, int splits) { return round_up(columns / 8, splits) * threads * 16; }

// The host's side.

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", what);
  std::abort();
}

inline void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

// Swizzled tiles of `tile_rows` x kDepth in a row-major matrix. Reads outside it give zeros, and writes are dropped.
inline CUtensorMap tile_map(const bf16* matrix, uint64_t rows, uint64_t columns, uint32_t tile_rows,
                            int promotion = 2) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t shape[] = {columns, rows}, stride[] = {columns * sizeof(bf16)};
  const cuuint32_t tile[] = {kDepth, tile_rows}, steps[] = {1, 1};
  CUtensorMap map;
  require(encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<bf16*>(matrix), shape, stride, tile, steps,
                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CUtensorMapL2promotion(promotion),
                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS,
          "the driver refused a tensor map");
  return map;
}

struct Launch {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  bool early = false;  // may start before the previous kernel ends, and waits for it by itself
  cudaStream_t stream = nullptr;

  template <class... Parameters, class... Arguments>
  void operator()(void (*kernel)(Parameters...), const Arguments&... arguments) const {
    cudaLaunchAttribute attributes[2];
    const cudaLaunchConfig_t config = configure(kernel, attributes);
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  // A cluster must lie within one group of multiprocessors, so large ones leave some idle.
  template <class Kernel>
  int resident_clusters(Kernel kernel) const {
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config = configure(kernel, attributes);
    config.numAttrs = 1;
    config.attrs = attributes;
    int count = 0;
    check(cudaOccupancyMaxActiveClusters(&count, kernel, &config));
    return count;
  }

 private:
  template <class Kernel>
  cudaLaunchConfig_t configure(Kernel kernel, cudaLaunchAttribute (&attributes)[2]) const {
    if (shared_bytes > 0)
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    attributes[0].id = cudaLaunchAttributeClusterDimension;
    attributes[0].val.clusterDim = {unsigned(cluster), 1, 1};
    attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[1].val.programmaticStreamSerializationAllowed = early;
    const unsigned skipped = cluster == 1;
    return {grid, dim3(threads), size_t(shared_bytes), stream, attributes + skipped, 2 - skipped};
  }
};

}  // namespace hopper
