// The read floor for benchmarks in other languages, which load this module and bring their own GPU memory.
#include "measure/floor.h"

#include <cstdio>
#include <exception>

// Microseconds, or -1 after a message on stderr.
extern "C" __attribute__((visibility("default"))) double wd_read_floor(const uint8_t* pool, size_t pool_bytes,
                                                                       size_t bytes, int calls, int replays) {
  try {
    return wd::measure::read_floor(*wd::measure::open_cuda(), {pool, pool_bytes}, bytes, {calls, replays});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return -1;
  }
}
