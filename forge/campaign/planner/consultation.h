// What a planning agent is shown, and how its reply is read.
#pragma once

#include <string>

#include "forge/campaign/run.h"

namespace wd::forge {

// As JSON, with each problem's last `detail` attempts, and more of its reference the more those are.
std::string standings_for_planner(Run& run, std::size_t detail);

// Records each decision, or why it was refused. Throws wd::Error if the reply holds no list of them.
void follow_plan(Run& run, const std::string& reply);

}  // namespace wd::forge
