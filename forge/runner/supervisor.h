#pragma once

namespace wd::forge {

// Starts a runner, stands between it and the judge until either ends, and returns its exit status.
int supervise(bool cuda, char** command);

}  // namespace wd::forge
