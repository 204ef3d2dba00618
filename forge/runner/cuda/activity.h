// CUPTI's record of what ran on the GPU, on every stream.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace wd::forge {

struct Activity {
  std::uint64_t start_ns = 0;
  std::uint64_t end_ns = 0;
  std::string kernel;              // empty for a copy or a memset
  std::uint64_t memset_bytes = 0;  // 0 for anything else
};

// False if CUPTI is missing or refuses. WARPFORGE_CUPTI names the library where the loader would not find it.
bool start_recording();

// The library that start_recording() opened, or null.
void* cupti();

// Everything since the last call.
std::vector<Activity> take_activities();

}  // namespace wd::forge
