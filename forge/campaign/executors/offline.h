// Carries a run's pending attempts to a host that has the GPU but no network, and their verdicts back.
#pragma once

#include <stop_token>

#include "forge/campaign/run.h"

namespace wd::forge {

// Returns how many attempts the batch was given. With `twice`, each is measured twice, so that a new best is
// confirmed on the same trip.
int export_batch(Run& run, const fs::path& batch, bool twice, const std::stop_token& stop);

struct Import {
  int recorded = 0;
  int ignored = 0;  // imported before, not needed, or another run's
};

Import import_batch(Run& run, const fs::path& batch);

// Attempts that wait for an executor.
std::vector<Attempt> awaiting_verdicts(Ledger& ledger);

}  // namespace wd::forge
