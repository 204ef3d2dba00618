// Hopper's asynchronous instructions as functions, and the host calls that go with them. The NVFP4 expert links to
// this file and to wgmma.h.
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

constexpr int kSlab = 64;       // tiles are cut into slabs of so many columns, the width of the 128-byte swizzle
constexpr int kRowBytes = 128;  // of a slab
constexpr int kSharedBytes = 227 * 1024;
constexpr uint64_t kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000;  // L2 policies

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Barriers and clusters. Shared memory is named by 32-bit addresses throughout.

// The shuffle hides where the address came from, or the compiler would read a slow special register at every use.
__device__ inline uint32_t shared_address(const void* pointer) {
  return __shfl_sync(~0u, uint32_t(__cvta_generic_to_shared(pointer)), 0);
}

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

__device__ inline void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
}

__device__ inline void barrier_wait(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// True in one lane of the warp. Unlike a test of the lane, it lets the compiler use uniform registers.
__device__ inline bool elected() {
  int chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// Waits for the whole cluster. It orders no memory, and so does not wait for earlier stores.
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

__device__ inline void load_tile(uint32_t to, const CUtensorMap& map, int row, int slab, uint32_t barrier,
                                 uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(row), "r"(slab), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ inline void store_tile(const CUtensorMap& map, int row, int slab, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {0, %1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(row), "r"(slab), "r"(from)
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

__device__ inline void operator+=(float4& a, float4 b) { a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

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

// Adds up the sums of a cluster's blocks, of which this is number `split`. Each ends with every splits-th group j of 8
// columns, and calls emit(j, total). `barrier` expects one arrival. The other threads must call cluster_meet().
template <int kColumns, class Emit>
__device__ inline void reduce_in_cluster(const Sums& sums, float4* inbox, uint32_t barrier, int threads, int splits,
                                         int split, Emit emit) {
  constexpr int kGroups = kColumns / 8;
  if (threadIdx.x == 0) barrier_expect(barrier, ceil_div(kGroups - split, splits) * splits * threads * sizeof(float4));
  uint32_t slot = shared_address(inbox) + (split * threads + threadIdx.x) * sizeof(float4);
  cluster_meet();  // the inboxes overlay the stages
  int owner = 0;
#pragma unroll
  for (int j = 0; j < kGroups; ++j) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
            in_block(slot, owner)),
        "r"(in_block(barrier, owner)), "f"(sums[4 * j]), "f"(sums[4 * j + 1]), "f"(sums[4 * j + 2]),
        "f"(sums[4 * j + 3])
        : "memory");
    if (++owner == splits) owner = 0, slot += splits * threads * sizeof(float4);
  }
  barrier_wait(barrier, 0);
#pragma unroll 1
  for (int j = split; j < kGroups; j += 2 * splits) {  // two at a time, to overlap their latencies
    const int other = j + splits < kGroups ? j + splits : j;
    float4 first = {}, second = {};
#pragma unroll 2
    for (int from = 0; from < splits; ++from) {
      first += inbox[(j - split + from) * threads + threadIdx.x];
      second += inbox[(other - split + from) * threads + threadIdx.x];
    }
    emit(j, first), emit(other, second);
  }
}

constexpr int inbox_bytes(int columns, int threads, int splits) { return round_up(columns / 8, splits) * threads * 16; }

// The host's side.

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", what);
  std::abort();
}

inline void check(cudaError_t status) { require(status == cudaSuccess, cudaGetErrorString(status)); }

// Tiles of a row-major matrix whose rows are cut into slabs of `slab_bytes`, laid out slab after slab. Slabs of 128
// bytes are swizzled. Reads outside the matrix give zeros, and writes are dropped.
inline CUtensorMap byte_map(const void* matrix, uint64_t rows, uint64_t row_bytes, uint32_t slab_bytes,
                            uint32_t tile_rows, uint32_t tile_slabs) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t shape[] = {slab_bytes / 2, rows, row_bytes / slab_bytes}, stride[] = {row_bytes, slab_bytes};
  const cuuint32_t tile[] = {slab_bytes / 2, tile_rows, tile_slabs}, steps[] = {1, 1, 1};
  const auto swizzle = slab_bytes == kRowBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  require(encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(matrix), shape, stride, tile, steps,
                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS,
          "the driver refused a tensor map");
  return map;
}

inline CUtensorMap tile_map(const bf16* matrix, int rows, int columns, int tile_rows, int tile_slabs) {
  return byte_map(matrix, rows, columns * sizeof(bf16), kRowBytes, tile_rows, tile_slabs);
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
