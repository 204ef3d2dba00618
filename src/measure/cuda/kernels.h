#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace wd::measure {

struct ReadLaunch {
  int shape;
  int multiprocessors;
  bool overlap;
  cudaStream_t stream;
};

int read_shape_count();

// `sink` is a word that the kernel may write.
cudaError_t launch_read(const void* data, size_t vectors, uint32_t* sink, const ReadLaunch& launch);
cudaError_t launch_fill(void* data, size_t vectors, const uint32_t* palette, uint64_t seed, cudaStream_t stream);

}  // namespace wd::measure
