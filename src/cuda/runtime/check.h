#pragma once

#include <cuda_runtime_api.h>

namespace wd::cuda {

// Throws an Error that says what was being done.
void check(cudaError_t status, const char* action);

int current_device();

// Throws unless the current device can read the pointer, which may be null. A wrong one would poison the CUDA context.
void require_on_device(const void* pointer, const char* owner, const char* name);

}  // namespace wd::cuda
