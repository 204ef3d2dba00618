#include "support/gpu.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "base/numbers.h"
#include "support/cuda/driver.h"

namespace wd::test {
namespace {

constexpr std::chrono::seconds kPatience{20};

CUmemAllocationProp memory_of_current_gpu() {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  cuda::check(cudaFree(nullptr), "starting the runtime");
  cuda::check(cudaGetDevice(&properties.location.id), "finding the current GPU");
  return properties;
}

std::span<uint8_t> map_between_holes(size_t bytes) {
  const CUmemAllocationProp properties = memory_of_current_gpu();
  size_t page = 0;
  WD_DRIVER(cuMemGetAllocationGranularity, &page, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  const size_t size = round_up(bytes, page);
  CUdeviceptr reserved = 0;
  WD_DRIVER(cuMemAddressReserve, &reserved, size + 2 * page, size_t{0}, CUdeviceptr{0}, 0ULL);
  CUmemGenericAllocationHandle memory = 0;
  WD_DRIVER(cuMemCreate, &memory, size, &properties, 0ULL);
  WD_DRIVER(cuMemMap, reserved + page, size, size_t{0}, memory, 0ULL);
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  WD_DRIVER(cuMemSetAccess, reserved + page, size, &access, size_t{1});
  return {reinterpret_cast<uint8_t*>(reserved + page), size};
}

}  // namespace

// Mapping is slow, so mappings are lent out again and never undone.
Pages map_gpu_pages(size_t bytes) {
  static std::vector<Pages> mappings;
  for (const Pages& pages : mappings) {
    if (pages.owner.use_count() == 1 && pages.bytes.size() >= bytes) return pages;
  }
  return mappings.emplace_back(Pages{std::make_shared<char>(), map_between_holes(bytes)});
}

void fill_gpu(void* address, uint8_t value, size_t bytes) {
  cuda::check(cudaMemset(address, value, bytes), "filling");
  cuda::check(cudaStreamSynchronize(nullptr), "filling");
}

void wait_for_gpu(void* stream, const std::string& work) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  cudaError_t status = cudaErrorNotReady;
  // The GPU is asked after the clock, so a process that was suspended past the deadline does not report a hang.
  for (bool late = false; status == cudaErrorNotReady && !late;) {
    late = std::chrono::steady_clock::now() >= deadline;
    std::this_thread::yield();
    status = cudaStreamQuery(static_cast<cudaStream_t>(stream));
  }
  if (status == cudaSuccess) return;
  std::printf("[  FAILED  ] %s: %s\n", work.c_str(),
              status == cudaErrorNotReady ? "the GPU hangs" : cudaGetErrorString(status));
  std::fflush(stdout);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace wd::test
