// The read that defines the floor, and the random fill. Both move each 16-byte vector once.
#include <cuda_runtime.h>

#include <algorithm>
#include <array>

#include "measure/cuda/kernels.h"
#include "measure/random.h"

namespace wd::measure {
namespace {

__device__ __forceinline__ uint4 load_streaming(const uint4* address) {
  uint4 value;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

template <int Threads, int Depth>
__global__ void __launch_bounds__(Threads) read_vectors(const uint4* data, size_t vectors, uint32_t* sink) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  constexpr size_t kChunk = size_t{Threads} * Depth;
  uint32_t sum = 0;
  for (size_t first = blockIdx.x * kChunk + threadIdx.x; first < vectors; first += gridDim.x * kChunk) {
    uint4 values[Depth];
#pragma unroll
    for (int i = 0; i < Depth; ++i) {
      values[i] = first + i * Threads < vectors ? load_streaming(data + first + i * Threads) : uint4{};
    }
#pragma unroll
    for (const uint4& value : values) sum ^= value.x ^ value.y ^ value.z ^ value.w;
  }
  if (sum == 0x12345679U) *sink = sum;  // almost never true, but the compiler must keep the loads
}

__global__ void fill_vectors(uint4* data, size_t vectors, const uint32_t* __restrict__ palette, uint64_t seed) {
  const size_t threads = size_t{gridDim.x} * blockDim.x;
  for (size_t index = size_t{blockIdx.x} * blockDim.x + threadIdx.x; index < vectors; index += threads) {
    uint32_t words[4];
    draw_vector(palette, seed, index, words);
    data[index] = make_uint4(words[0], words[1], words[2], words[3]);
  }
}

constexpr int kUnlimited = 1 << 20;

struct ReadShape {
  void (*kernel)(const uint4*, size_t, uint32_t*);
  int threads;
  int depth;
  int blocks_per_multiprocessor;
};

template <int Threads, int Depth>
ReadShape shape_of(int blocks_per_multiprocessor) {
  return {read_vectors<Threads, Depth>, Threads, Depth, blocks_per_multiprocessor};
}

const std::array kReadShapes{shape_of<512, 4>(2),          shape_of<512, 4>(4), shape_of<512, 4>(kUnlimited),
                             shape_of<256, 4>(kUnlimited), shape_of<512, 8>(1), shape_of<1024, 2>(2)};

}  // namespace

int read_shape_count() { return kReadShapes.size(); }

cudaError_t launch_read(const void* data, size_t vectors, uint32_t* sink, const ReadLaunch& launch) {
  const ReadShape& shape = kReadShapes.at(launch.shape);
  const size_t chunks = ceil_div<size_t>(vectors, shape.threads * shape.depth);
  const size_t most_blocks = static_cast<size_t>(launch.multiprocessors) * shape.blocks_per_multiprocessor;
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(std::clamp<size_t>(chunks, 1, most_blocks));
  config.blockDim = dim3(shape.threads);
  config.stream = launch.stream;
  config.attrs = &overlap;
  config.numAttrs = launch.overlap ? 1 : 0;
  return cudaLaunchKernelEx(&config, shape.kernel, static_cast<const uint4*>(data), vectors, sink);
}

cudaError_t launch_fill(void* data, size_t vectors, const uint32_t* palette, uint64_t seed, cudaStream_t stream) {
  constexpr size_t kThreads = 512;
  const size_t blocks = std::clamp<size_t>(ceil_div(vectors, kThreads), 1, 4096);
  fill_vectors<<<blocks, kThreads, 0, stream>>>(static_cast<uint4*>(data), vectors, palette, seed);
  return cudaGetLastError();
}

}  // namespace wd::measure
