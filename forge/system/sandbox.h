// Runs untrusted programs. docs/forge-judge.md says what each kind of sandbox guarantees.
#pragma once

#include <string>
#include <vector>

#include "forge/system/process.h"

namespace wd::forge {

struct Sandbox {
  fs::path scratch;                // the working folder
  std::vector<fs::path> readable;  // besides the system's programs and libraries
  bool gpu = false;
  fs::path cache = {};                       // may be written, like the scratch folder
  std::vector<std::string> supervisor = {};  // a trusted command that starts the program as its own child
};

// The kind that leaves the user's files open. It is used only where WARPFORGE_SANDBOX names it.
inline constexpr std::string_view kUnconfined = "seccomp";

// The kind that WARPFORGE_SANDBOX names, else "bubblewrap", else "landlock". Throws if that does not work here.
const std::string& sandbox_kind();

// How many processes of a sandboxed group are the sandbox's own.
int sandbox_processes();

// The few variables that programs need to find their libraries and devices, and no secret.
Environment plain_environment(const fs::path& home);

// A process with a plain environment, merged output, and limits on output, file size and process count.
ProcessSpec sandboxed(const std::vector<std::string>& argv, const Sandbox& sandbox);

// Bubblewrap reports a signal as an exit status; this undoes that.
ProcessResult unwrap(ProcessResult result);

}  // namespace wd::forge
