#pragma once

#include <span>

namespace wd::forge {

// Confines this process and all that it starts. `rules` are pairs: "read" or "write", and a path. Throws if the kernel
// cannot.
void enter_landlock(std::span<char* const> rules);

}  // namespace wd::forge
