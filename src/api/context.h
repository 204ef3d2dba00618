#pragma once

#include <warpdecode/warpdecode.h>

#include <cstddef>

#include "ops/arguments.h"

namespace wd {

inline wd_context checked_context(const wd_context* given) {
  wd_context context = read_sized(given, "context");
  // Programs that were built without this field were promised invariance.
  if (context.size <= offsetof(wd_context, batch_invariant)) context.batch_invariant = 1;
  require_range(context.device, WD_DEVICE_CPU, WD_DEVICE_CUDA, {"context", "device"});
  require_range(context.kernel, WD_KERNEL_AUTO, WD_KERNEL_TILE, {"context", "kernel"});
  require_range(context.threads, 0, 1024, {"context", "threads"});
  return context;
}

}  // namespace wd
