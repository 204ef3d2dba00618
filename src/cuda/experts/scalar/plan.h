#pragma once

#include "cuda/experts/smem_layout.h"
#include "format/formats.h"

namespace wd {

// Whether each projection's weights can be loaded as vectors.
struct ScalarPlan {
  bool wide_gate_up;
  bool wide_down;
};

inline ScalarPlan plan_scalar(const Experts& experts) {
  const int bits = format_info(experts.format).bits;
  return {rows_are_wide(experts.gate, bits) && rows_are_wide(experts.up, bits), rows_are_wide(experts.down, bits)};
}

}  // namespace wd
