// Puts a report's files into a folder that may hold the user's own.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "forge/system/files.h"

namespace wd::forge {

using Files = std::map<fs::path, std::string>;  // by path within the folder

// All are written aside first, and then renamed into place. Files that an earlier call put under best/, and that are
// no longer wanted, go. Throws, with nothing touched, if a file in the way is not as a report left it. Digests in the
// folder say which are; where there are none, `is_ours` is asked.
void publish(const fs::path& folder, const Files& files, const std::function<bool(const fs::path&)>& is_ours);

}  // namespace wd::forge
