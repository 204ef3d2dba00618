#pragma once

#include <warpdecode/warpdecode.h>

#include "ops/moe/block.h"

namespace wd::cpu {

void run_block(const wd_context& context, const Block& block, const Batch& batch);

}  // namespace wd::cpu
