#pragma once

#include <gmock/gmock.h>

#include <string>

#include "base/error.h"

namespace wd::checkpoint {

inline auto refused_with(const std::string& words) { return testing::ThrowsMessage<Error>(testing::HasSubstr(words)); }

}  // namespace wd::checkpoint
