// Several judges on one device. Starting processes, compiling and warming up take far longer than the timed calls, so
// all lanes do that at once. Then each times in turn while the others stand still, and so on in step.
#pragma once

#include <cstddef>
#include <functional>

#include "forge/judge/judge.h"

namespace wd::forge {

// Calls `lane` on `count` threads, and passes on the first exception. A lane may use the device at any time, and has
// it to itself inside the Exclusively that it is given.
void run_lanes(std::size_t count, const std::function<void(const Exclusively&)>& lane);

}  // namespace wd::forge
