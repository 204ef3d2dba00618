#pragma once

#include <warpdecode/warpdecode.h>

#include <algorithm>
#include <cstdint>

#include "cpu/pool.h"
#include "format/quantize.h"

namespace wd::cpu {

constexpr int64_t kWeightsATask = 1 << 16;

// Calls body(expert, row) for `rows` rows of each expert, in tasks large enough to be worth handing out.
template <class Body>
void for_each_row(const wd_context& context, const QuantizeJob& job, int rows, const Body& body) {
  const int64_t row_weights = int64_t{job.matrix.rows} * job.matrix.columns / rows;
  const int64_t step = ceil_div(kWeightsATask, row_weights);
  const int64_t total = int64_t{job.experts} * rows;
  parallel_for(context.threads, ceil_div(total, step), [&](int64_t task) {
    for (int64_t index = task * step; index < std::min(total, (task + 1) * step); ++index) {
      body(static_cast<int>(index / rows), static_cast<int>(index % rows));
    }
  });
}

}  // namespace wd::cpu
