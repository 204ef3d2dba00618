#pragma once

#include <warpdecode/warpdecode.h>

#include "ops/moe/block.h"

namespace wd::cpu {

PlanSummary plan_block(const wd_context& context, const Block& block, int64_t tokens, int top_k);
void run_block(const wd_context& context, const Block& block, const Batch& batch);

}  // namespace wd::cpu
