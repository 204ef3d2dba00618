// A device, as a runner process sees it. Failures throw std::runtime_error.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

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

  // Waits until the device is idle, and forgets what it has done.
  virtual void settle() = 0;
  // The time covers every stream. With a lead, the GPU is kept busy that long first, and its L2 starts cold.
  virtual void start(double lead_seconds) = 0;
  virtual Timing stop() = 0;
};

// Writes down what a call asks of the GPU, for a Replay in another process.
class Recorder {
 public:
  virtual ~Recorder() = default;

  // Call it before each call to record: it saves the memory that the last one used, as the next one finds it.
  virtual void begin(std::span<const char> arena) = 0;
  // `results` are the addresses of returned outputs.
  virtual void end(const std::vector<const void*>& results) = 0;
  // Throws, saying why, if the call cannot be replayed.
  virtual std::string recording() = 0;
};

class Replay {
 public:
  virtual ~Replay() = default;

  // Puts memory back as the recorded call found it, so that no replay can leave anything for the next.
  virtual void rewind(char* arena) = 0;
  virtual void launch(std::span<const void*> results) = 0;
  [[nodiscard]] virtual std::size_t steps() const = 0;
  // In words: the most registers and local memory that a thread of its kernels has, in whatever language.
  [[nodiscard]] virtual std::string usage() const = 0;
};

std::unique_ptr<Backend> make_cpu_backend();
std::unique_ptr<Backend> make_cuda_backend();
// These four need the CUDA back end. Make the recorder before any candidate's code is loaded.
std::unique_ptr<Recorder> make_recorder();
std::unique_ptr<Replay> make_replay(std::string_view recording);
double longest_preemption(double seconds);
// The hardware's counters over `launch`, in words. They take several passes, and `reset` comes before each.
std::string read_counters(const std::function<void()>& reset, const std::function<void()>& launch);

// Removes host memory from every core's caches.
void evict(const void* data, std::size_t bytes);

// The first GPU's attributes, as a JSON object.
std::string describe_gpu();

// 0 if unknown.
int gpu_clock_mhz();

}  // namespace wd::forge
