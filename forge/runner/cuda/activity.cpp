#include "forge/runner/cuda/activity.h"

#include <cupti_activity.h>

#include <cstdlib>
#include <mutex>
#include <utility>

#include "forge/runner/cuda/library.h"

namespace wd::forge {
namespace {

// Small, since CUPTI takes a new one after every flush.
constexpr std::size_t kBufferBytes = 64U << 10;

struct Log {
  void* library = nullptr;
  std::mutex mutex;
  std::vector<Activity> activities;
};

// Never destroyed: CUPTI's own thread may call back while the process exits.
Log& activity_log() {
  static auto* const instance = new Log;
  return *instance;
}

// Later versions of these records only add fields at the end.
Activity read_record(const CUpti_Activity* record) {
  if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    const auto* kernel = reinterpret_cast<const CUpti_ActivityKernel9*>(record);
    return {kernel->start, kernel->end, kernel->name != nullptr ? kernel->name : "unnamed", 0};
  }
  if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    const auto* fill = reinterpret_cast<const CUpti_ActivityMemset4*>(record);
    return {fill->start, fill->end, "", fill->bytes};
  }
  const auto* copy = reinterpret_cast<const CUpti_ActivityMemcpy5*>(record);
  return {copy->start, copy->end, "", 0};
}

void CUPTIAPI lend_buffer(std::uint8_t** buffer, std::size_t* size, std::size_t* max_records) {
  *buffer = new std::uint8_t[kBufferBytes]();
  *size = kBufferBytes;
  *max_records = 0;
}

void CUPTIAPI read_buffer(CUcontext /*context*/, std::uint32_t /*stream*/, std::uint8_t* buffer, std::size_t /*size*/,
                          std::size_t filled) {
  static auto* const next_record = WD_FUNCTION(activity_log().library, cuptiActivityGetNextRecord);
  const std::scoped_lock lock(activity_log().mutex);
  for (CUpti_Activity* record = nullptr; next_record(buffer, filled, &record) == CUPTI_SUCCESS;) {
    activity_log().activities.push_back(read_record(record));
  }
  delete[] buffer;
}

// A process can hold only one CUPTI, so torch's comes first.
void* open_cupti() {
  for (const int mode : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
    for (const char* name : {"libcupti.so.13", "libcupti.so.12"}) {
      if (void* library = dlopen(name, mode)) return library;
    }
  }
  const char* path = std::getenv("WARPFORGE_CUPTI");  // NOLINT(concurrency-mt-unsafe): nothing sets variables
  return path != nullptr ? dlopen(path, RTLD_NOW) : nullptr;
}

}  // namespace

bool start_recording() {
  void* library = activity_log().library = open_cupti();
  if (library == nullptr) return false;
  auto* enable = WD_FUNCTION(library, cuptiActivityEnable);
  return WD_FUNCTION(library, cuptiActivityRegisterCallbacks)(lend_buffer, read_buffer) == CUPTI_SUCCESS &&
         enable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) == CUPTI_SUCCESS &&
         enable(CUPTI_ACTIVITY_KIND_MEMCPY) == CUPTI_SUCCESS && enable(CUPTI_ACTIVITY_KIND_MEMSET) == CUPTI_SUCCESS;
}

void* cupti() { return activity_log().library; }

std::vector<Activity> take_activities() {
  static auto* const flush = WD_FUNCTION(activity_log().library, cuptiActivityFlushAll);
  flush(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  const std::scoped_lock lock(activity_log().mutex);
  return std::exchange(activity_log().activities, {});
}

}  // namespace wd::forge
