// Reaches the driver through the runtime, so that the library loads on machines without libcuda.
#pragma once

#include <cuda_runtime_api.h>

namespace wd::cuda {

// The function as it was in that CUDA version, or null if the driver is older.
template <class Function>
Function* driver_function(const char* name, [[maybe_unused]] unsigned version) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found{};
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault, &found);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, &found);
#endif
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess ? reinterpret_cast<Function*>(function) : nullptr;
}

}  // namespace wd::cuda
