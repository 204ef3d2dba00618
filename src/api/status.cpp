#include "api/status.h"

#include <array>
#include <cstdio>
#include <new>

#include "base/error.h"

namespace wd {
namespace {

// Fixed in size, so that running out of memory can be reported too.
thread_local std::array<char, 2048> last_error{};

wd_status record(wd_status status, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

wd_status status_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kInvalidArgument:
      return WD_INVALID_ARGUMENT;
    case ErrorKind::kUnsupported:
      return WD_UNSUPPORTED;
    case ErrorKind::kBadFile:
      return WD_BAD_FILE;
    case ErrorKind::kDevice:
      return WD_DEVICE_ERROR;
  }
  return WD_INTERNAL_ERROR;
}

}  // namespace

wd_status status_of_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(status_of(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return record(WD_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return record(WD_INTERNAL_ERROR, error.what());
  } catch (...) {
    return record(WD_INTERNAL_ERROR, "an unknown exception");
  }
}

}  // namespace wd

const char* wd_last_error(void) { return wd::last_error.data(); }
