// Where this program's own parts are.
#pragma once

#include <vector>

#include "forge/system/files.h"

namespace wd::forge {

// The folder of the runner's program, library, scripts and header. Throws if it is missing.
const fs::path& runtime_dir();

// Where `make` would have put this path of .deps/: above the program, and in its source unless it came in a wheel.
std::vector<fs::path> fetched_places(const fs::path& path);

}  // namespace wd::forge
