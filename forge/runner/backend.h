// A device, as a runner process sees it. Failures throw std::runtime_error.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "forge/system/descriptor.h"

namespace wd::forge {

struct Timing {
  double seconds = 0;
  bool device_timed = false;  // else by the host's clock
  std::string kernels;        // one a line
};

class Backend {
 public:
  virtual ~Backend() = default;

  // The arena is memory that the reference's process creates and the candidate's maps. Mapping one drops the last.
  virtual Descriptor create_arena(std::size_t bytes) = 0;
  virtual char* map_arena(int fd, std::size_t bytes) = 0;
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;

  // Waits until the device is idle. Returns whether a kernel has run since the last stop() or settle().
  virtual bool settle() = 0;
  // The time covers every stream, and the GPU's L2 starts cold.
  virtual void start(double lead_seconds) = 0;
  virtual Timing stop() = 0;
};

std::unique_ptr<Backend> make_cpu_backend();
std::unique_ptr<Backend> make_cuda_backend();

// Removes host memory from every core's caches.
void evict(const void* data, std::size_t bytes);

// The first GPU's attributes, as a JSON object.
std::string describe_gpu();

// 0 if unknown.
int gpu_clock_mhz();

}  // namespace wd::forge
