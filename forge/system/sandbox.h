// Runs untrusted programs. docs/forge-judge.md says what each kind of sandbox guarantees.
#pragma once

#include <string>
#include <vector>

#include "forge/system/process.h"

namespace wd::forge {

struct Sandbox {
  fs::path scratch;                // the working folder, and the only one that can be written
  std::vector<fs::path> readable;  // besides the system's programs and libraries
  bool gpu = false;
};

// "bubblewrap", or "seccomp" where the host does not allow that or WARPFORGE_SANDBOX=seccomp.
std::string sandbox_kind();

// The few variables that programs need to find their libraries and devices, and no secret.
Environment plain_environment(const fs::path& home);

// A process with a plain environment, merged output, and limits on output, file size and process count.
ProcessSpec sandboxed(std::vector<std::string> argv, const Sandbox& sandbox);

// Bubblewrap reports a signal as an exit status; this undoes that.
ProcessResult unwrap(ProcessResult result);

}  // namespace wd::forge
