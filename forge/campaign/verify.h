// `warpforge verify`: judges a suite's shipped kernels again, also on the sizes that were held out from the workers.
// It is an offline run with no workers, whose batch lies in its own folder.
#pragma once

#include "forge/campaign/run.h"

namespace wd::forge {

Config verifying_config(const Target& target);

// Compiles each problem's solutions/ into the run's batch, and returns that. One that is packed already is left as it
// is, so that the judging host needs no compiler.
fs::path pack_shipped(Run& run, const fs::path& problems, const std::stop_token& stop);

struct Verification {
  std::string csv;                  // a row for each shipped kernel
  std::vector<std::string> faults;  // empty if every problem has a kernel, and every kernel is verified
};

// Records the judged batch's verdicts. A kernel that fails or loses badly on a held-out size counts as failed.
Verification conclude_verification(Run& run, const fs::path& batch);

}  // namespace wd::forge
