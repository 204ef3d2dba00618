#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <stdexcept>

#include "cuda/runtime/check.h"
#include "support/text.h"

namespace wd::test {

// Calls the driver through the runtime, so that the tests load on machines without libcuda.
template <class Function, class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  int version = 0;
  cuda::check(cudaDriverGetVersion(&version), name);
  version = std::min(version, CUDA_VERSION);
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found{};
  cuda::check(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault, &found), name);
  if (function == nullptr) throw std::runtime_error(text("the driver has no ", name));
  const CUresult status = reinterpret_cast<Function*>(function)(arguments...);
  if (status != CUDA_SUCCESS) throw std::runtime_error(text(name, " failed with CUresult ", status));
}

}  // namespace wd::test

#define WD_DRIVER(function, ...) ::wd::test::call_driver<decltype(function)>(#function, __VA_ARGS__)
