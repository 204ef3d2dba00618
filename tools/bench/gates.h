// A layer's router and shared gate, as one run of bytes: router weights, shared gate, logit bias, selection bias.
#pragma once

#include <warpdecode/warpdecode.h>

#include <cstdint>
#include <vector>

#include "bench/presets.h"

namespace wd::bench {

std::vector<uint8_t> draw_gates(const Model& model, uint64_t seed);

// Points `router` at a copy of those bytes, and `block` at the router and the shared gate.
void bind_gates(const Model& model, const uint8_t* gates, wd_router& router, wd_block& block);

}  // namespace wd::bench
