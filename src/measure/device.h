// A CPU or a GPU, as a benchmark needs it: memory, random data, a timer and a plain read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "measure/random.h"

namespace wd::measure {

// Data counts as cold once this many times the last-level cache has been read since. Caches are not strictly LRU.
constexpr size_t kColdCacheMultiple = 4;
constexpr size_t kMemoryAlignment = 256;

using Memory = std::unique_ptr<uint8_t, void (*)(uint8_t*)>;

struct Repeats {
  int calls;    // in one replay
  int replays;  // each gives one time
};

class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual void* stream() const = 0;  // a cudaStream_t; null on the CPU
  [[nodiscard]] virtual size_t free_bytes() const = 0;

  // The bytes that timed calls must read between two reads of the same data for it to be cold. 0 where time() empties
  // the caches itself.
  [[nodiscard]] virtual size_t cold_distance() const = 0;

  virtual Memory allocate(size_t bytes) = 0;

  // In any direction and from any thread. Ordered after earlier work, and complete on return.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;

  // `data` is whole, aligned 16-byte vectors. Every device gives the same bytes for a seed.
  virtual void fill(std::span<uint8_t> data, const Palette& palette, uint64_t seed) = 0;

  // Microseconds a call, for each replay of call(0) ... call(calls - 1). On a GPU the calls enqueue work on stream(),
  // and are captured in a graph. On the CPU the caches are emptied before each.
  virtual std::vector<double> time(Repeats repeats, const std::function<void(int)>& call) = 0;

  // Whether other processes have competed for the device since this was last asked. Only the CPU can tell.
  virtual bool was_busy() { return false; }

  // One launch that only reads `data`, in one of read_shapes() ways. `overlap` makes it a programmatic dependent
  // launch.
  [[nodiscard]] virtual int read_shapes() const = 0;
  virtual void read(std::span<const uint8_t> data, int shape, bool overlap) = 0;
};

std::unique_ptr<Device> open_cpu(int threads = 0);  // 0: every usable core
std::unique_ptr<Device> open_cuda();                // the current GPU; throws without one

}  // namespace wd::measure
