// MoE layers of served models, at their real sizes.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/model.h"

namespace wd::bench {

using checkpoint::Model;

// BF16 SwiGLU experts under a renormalised softmax router, with no shared expert.
Model plain_model(int hidden, int intermediate, int experts, int top_k);

std::vector<std::string> preset_names();
std::optional<Model> find_preset(std::string_view name);

// One of `ranks` tensor-parallel slices of the routed and shared experts.
Model sharded(Model model, int ranks);

}  // namespace wd::bench
