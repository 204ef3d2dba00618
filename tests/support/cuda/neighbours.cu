#include <stdexcept>

#include "cuda/runtime/check.h"
#include "support/cuda/streams.h"

namespace wd::test {
namespace {

constexpr int kThreads = 1024;
constexpr int kMostCopies = 64;
constexpr int kCopyingBlocks = 8;

// Long enough for the host to enqueue the call behind it.
constexpr int kStallMicroseconds = 300;

struct Copies {
  int count;
  uint8_t* to[kMostCopies];
  const uint8_t* from[kMostCopies];
  size_t bytes[kMostCopies];
};

__device__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

__device__ void stall(int microseconds) {
  const uint64_t end = nanoseconds() + uint64_t{1000} * microseconds;
  while (nanoseconds() < end) __nanosleep(200);
}

__global__ void __launch_bounds__(kThreads) hog(int microseconds) { stall(microseconds); }

__global__ void __launch_bounds__(kThreads) late_copy(const __grid_constant__ Copies copies) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  stall(kStallMicroseconds);
  for (int copy = blockIdx.x; copy < copies.count; copy += gridDim.x) {
    for (size_t i = threadIdx.x; i < copies.bytes[copy]; i += blockDim.x) copies.to[copy][i] = copies.from[copy][i];
  }
}

}  // namespace

void launch_hog(const Stream& stream, int microseconds) {
  int device = 0;
  int multiprocessors = 0;
  cuda::check(cudaGetDevice(&device), "finding the current GPU");
  cuda::check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device), "sizing the GPU");
  hog<<<multiprocessors * 7 / 4, kThreads, 0, stream.get()>>>(microseconds);
  cuda::check(cudaGetLastError(), "launching the hog");
}

void launch_late_copy(const Stream& stream, const std::vector<Region>& to, const std::vector<Region>& from) {
  if (to.size() > kMostCopies) throw std::length_error("too many regions for one late copy");
  Copies copies{};
  for (; copies.count < static_cast<int>(to.size()); ++copies.count) {
    copies.to[copies.count] = to[copies.count].data();
    copies.from[copies.count] = from.at(copies.count).data();
    copies.bytes[copies.count] = to[copies.count].size();
  }
  late_copy<<<kCopyingBlocks, kThreads, 0, stream.get()>>>(copies);
  cuda::check(cudaGetLastError(), "launching the late copy");
}

}  // namespace wd::test
