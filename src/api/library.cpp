#include <warpdecode/warpdecode.h>

#include "api/status.h"
#include "base/error.h"
#include "cuda/runtime/device.h"
#include "format/formats.h"

const char* wd_version(void) { return WD_VERSION; }

int32_t wd_cuda_device_count(void) { return wd::cuda::device_count(); }

wd_status wd_check_cuda(void) { return wd::guarded(wd::cuda::require_device); }

const char* wd_format_name(int32_t format) {
  for (const wd::FormatInfo& info : wd::all_formats()) {
    if (static_cast<int32_t>(info.id) == format) return info.name;
  }
  return nullptr;
}

wd_status wd_format_from_name(const char* name, int32_t* format) {
  return wd::guarded([&] {
    wd::require(name != nullptr && format != nullptr, "name or format is null");
    *format = wd::format_named(name).id;
  });
}
