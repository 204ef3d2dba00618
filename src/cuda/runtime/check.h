#pragma once

#include <cuda_runtime_api.h>
#include <warpdecode/warpdecode.h>

#include "format/matrix.h"

namespace wd::cuda {

// Throws an Error that says what was being done.
void check(cudaError_t status, const char* action);

int current_device();

// Throws unless the current device can read the pointer, which may be null. A wrong one would poison the CUDA context.
void require_on_device(const void* pointer, const char* owner, const char* name);
void require_on_device(const Matrix& matrix, const char* name);

// Memory that a graph allocates does not exist yet while it is captured, so pointers cannot be checked then.
bool capturing(const wd_context& context);

}  // namespace wd::cuda
