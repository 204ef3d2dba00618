#include "cuda/runtime/launcher.h"

#include <cuda.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "base/error.h"
#include "cuda/runtime/check.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/driver.h"

namespace wd::cuda {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "reading the GPU's properties");
  return value;
}

struct PreparedKernel {
  const void* kernel;
  int device;
  int code_version;
};

PreparedKernel prepare(const void* kernel, const Grid& grid, int device, const GpuFacts& gpu) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  const int most = gpu.shared_bytes_per_block - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most), "preparing a kernel");
  const int percent = grid.takes_all_shared_memory ? cudaSharedmemCarveoutMaxShared : grid.shared_percent;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, percent), "preparing a kernel");
  return {kernel, device, attributes.ptxVersion};
}

// Preparing twice is harmless, so a fixed table will do, and a call allocates nothing.
PreparedKernel prepared(const void* kernel, const Grid& grid, int device, const GpuFacts& gpu) {
  static std::mutex mutex;
  static std::array<PreparedKernel, 256> table{};
  static size_t added = 0;
  const std::scoped_lock lock(mutex);
  const auto* found = std::ranges::find_if(
      table, [&](const PreparedKernel& entry) { return entry.kernel == kernel && entry.device == device; });
  if (found != table.end()) return *found;
  return table[added++ % table.size()] = prepare(kernel, grid, device, gpu);
}

}  // namespace

Launcher::Launcher(const wd_context& context)
    : stream_(static_cast<cudaStream_t>(context.stream)),
      overlap_(context.overlap_launch != 0),
      device_(current_device()) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device_);
  if (major < 8) fail(ErrorKind::kUnsupported, "GPU {} has compute capability {}.x; 8.0 is needed", device_, major);
  gpu_ = {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device_),
          .shared_bytes_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device_),
          .memory_gigabytes_per_second = memory_gigabytes_per_second()};
}

bool Launcher::may_cooperate() const {
  static const auto green_context_of = driver_function<CUresult(CUstream, void**)>("cuStreamGetGreenCtx", 12040);
  void* green_context = nullptr;
  if (green_context_of != nullptr && green_context_of(stream_, &green_context) != CUDA_SUCCESS) return false;
  return green_context == nullptr && attribute(cudaDevAttrCooperativeLaunch, device_) != 0;
}

int Launcher::code_version(const void* kernel) const { return prepared(kernel, {}, device_, gpu_).code_version; }

bool Launcher::enqueue(const void* kernel, const Grid& grid, void** arguments) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (prepared(kernel, grid, device_, gpu_).code_version >= 90 && overlap_) {
    attributes.at(count).id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes.at(count++).val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cooperative) {
    attributes.at(count).id = cudaLaunchAttributeCooperative;
    attributes.at(count++).val.cooperative = 1;
  }
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.warps * 32),
                                  .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                  .stream = stream_,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  const cudaError_t status = cudaLaunchKernelExC(&config, kernel, arguments);
  // MPS, for one, can give a process fewer multiprocessors than the card reports.
  if (status == cudaErrorCooperativeLaunchTooLarge) {
    cudaGetLastError();
    return false;
  }
  check(status, "launching a kernel");
  overlap_ = true;
  return true;
}

}  // namespace wd::cuda
