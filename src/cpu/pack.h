#pragma once

#include <warpdecode/warpdecode.h>

#include <span>

#include "format/pack.h"

namespace wd::cpu {

// There is a plan for each row of each expert. plan_rows() reads only the job's sizes and dense weights.
void plan_rows(const wd_context& context, const QuantizeJob& job, std::span<RowPlan> plans);
void pack(const wd_context& context, const QuantizeJob& job, std::span<const RowPlan> plans);
void unpack(const wd_context& context, const QuantizeJob& job);

}  // namespace wd::cpu
