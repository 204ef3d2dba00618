// The arrays of a layer's routed experts, or of its shared one.
#pragma once

#include <string>

#include "checkpoint/naming.h"
#include "checkpoint/plan.h"

namespace wd::checkpoint {

// Adds arrays named "OWNER.gate.weights" and so on, and gives `set` the width and format that they have. A launch takes
// one format, so all matrices are widened if any has an obstacle, or if they differ. Returns the bytes stored.
int64_t add_experts(Plan& plan, Sources& sources, const std::string& owner, const Naming& naming,
                    const MatrixRequest& common, const QuantizationConfig& formats, ExpertSet& set);

}  // namespace wd::checkpoint
