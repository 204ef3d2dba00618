#pragma once

#include <warpdecode/warpdecode.h>

#include <span>

#include "format/pack.h"

namespace wd::cuda {

// As on the CPU. The plans are in host memory, so the first two wait for the stream.
void plan_rows(const wd_context& context, const QuantizeJob& job, std::span<RowPlan> plans);
void pack(const wd_context& context, const QuantizeJob& job, std::span<const RowPlan> plans);
void unpack(const wd_context& context, const QuantizeJob& job);

}  // namespace wd::cuda
