#pragma once

namespace wd {

// The cores in this thread's affinity mask, capped by the cgroup's CPU quota.
int usable_cores();

}  // namespace wd
