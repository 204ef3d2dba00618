// The float64 oracle of decode attention, with nothing rounded. All tensors are host memory, and none is written.
#pragma once

#include <cstdint>
#include <vector>

#include "ops/attention/views.h"

namespace wd {

struct ReferenceAttention {
  std::vector<double> key;  // the new token's, as the cache should get it
  std::vector<double> y;
};

// For a sequence that sees at least its own token, and has all of its pages.
ReferenceAttention reference_attention(const AttentionCall& call, int64_t sequence);

}  // namespace wd
