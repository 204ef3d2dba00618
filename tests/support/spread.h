// Tensors whose strides reach past 32 bits. Only the rows in use are written, which on the CPU is all that exists.
#pragma once

#include <vector>

#include "support/runner.h"

namespace wd::test {

// Runs `tokens` with the layer's packed expert i stored as expert places[i] of `total`, at least 16 MiB apart.
void run_spread_experts(const Variant& variant, const Layer& layer, const Tokens& tokens,
                        const std::vector<int>& places, int total);

// Runs `tokens` with every tensor of the batch at this stride.
void run_spread_tokens(const Runner& runner, const Tokens& tokens, int64_t stride);

}  // namespace wd::test
