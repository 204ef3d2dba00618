// The system calls that a confined process may not make.
#pragma once

#include <cstdint>
#include <string>

namespace wd::forge {

enum class Filter : std::uint8_t {
  kNone,
  kConfine,      // no leaving the process group, no tracing, no connections
  kAndMetadata,  // nor a change to any file's mode, owner, times or attributes, which Landlock does not guard
};

// A seccomp program, as the kernel takes it. Empty for kNone.
std::string filter_program(Filter filter);

}  // namespace wd::forge
