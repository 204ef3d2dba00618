// The operating system's side of Process.
#pragma once

#include <sys/types.h>

#include <cstdint>

#include "forge/system/process.h"

namespace wd::forge {

struct Child {
  pid_t pid = -1;  // also its process group
  Descriptor out;
  Descriptor err;
  Descriptor lifeline;  // the group is killed when this closes
};

// The child is killed when the calling thread ends. Throws if the program cannot be started.
Child spawn(const ProcessSpec& spec);

struct GroupUsage {
  int processes = 0;  // zombies apart
  int awake = 0;      // those that can run user code: not stopped, and not stuck in the kernel
  std::uint64_t resident_bytes = 0;
};

GroupUsage usage_of_group(pid_t group);

}  // namespace wd::forge
