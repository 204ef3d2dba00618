// How busy the cores of this process are.
#pragma once

#include <string>

namespace wd {

// The time that they have worked, from the text of /proc/stat, which counts in steps of 10 ms. Time that a hypervisor
// took away counts too.
double busy_core_seconds(const std::string& stat);

// How many of them may be at work while `needed` are still free: the rest, and the system's chores on each.
double harmless_load(int needed);

}  // namespace wd
