#pragma once

#include "bench/benchmark.h"
#include "tune/search.h"

namespace wd::tune {

// Times a layer's routed experts as the benchmark does. The tuning table must be empty, so that no tuning means the
// planner's choices. `device` must outlive the result.
Stopwatch stopwatch_for(measure::Device& device, wd_device kind, const bench::Model& model);

}  // namespace wd::tune
