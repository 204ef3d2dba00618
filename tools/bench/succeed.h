#pragma once

#include <warpdecode/warpdecode.h>

#include "base/error.h"

namespace wd::bench {

// The library would not run a call.
class Refusal : public Error {
 public:
  Refusal() : Error(ErrorKind::kInvalidArgument, wd_last_error()) {}
};

inline void succeed(wd_status status) {
  if (status != WD_OK) throw Refusal();
}

}  // namespace wd::bench
