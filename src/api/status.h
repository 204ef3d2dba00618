// The one place where exceptions become status codes.
#pragma once

#include <warpdecode/warpdecode.h>

namespace wd {

// Call inside a catch block. Keeps the message for wd_last_error().
wd_status status_of_current_exception() noexcept;

template <class Body>
wd_status guarded(const Body& body) noexcept {
  try {
    body();
    return WD_OK;
  } catch (...) {
    return status_of_current_exception();
  }
}

}  // namespace wd
