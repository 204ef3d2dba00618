#pragma once

#include <optional>

namespace wd::forge {

// Sleeps for a moment, and gives the number of this process's cores that were at work meanwhile, if that is more than
// the system's own chores explain. Time that a hypervisor took away counts too.
std::optional<double> busy_cores();

}  // namespace wd::forge
