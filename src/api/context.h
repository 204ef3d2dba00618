#pragma once

#include <warpdecode/warpdecode.h>

#include "ops/arguments.h"

namespace wd {

inline wd_context checked_context(const wd_context* given) {
  const wd_context context = read_sized(given, "context");
  require_range(context.device, WD_DEVICE_CPU, WD_DEVICE_CUDA, {"context", "device"});
  require_range(context.kernel, WD_KERNEL_AUTO, WD_KERNEL_GROUPED, {"context", "kernel"});
  require_range(context.threads, 0, 1024, {"context", "threads"});
  return context;
}

}  // namespace wd
