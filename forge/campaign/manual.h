// `warpforge next`, `submit` and `withdraw`: how an agent or a person takes part, with or without a live run.
#pragma once

#include <optional>
#include <stop_token>
#include <string>

#include "forge/campaign/run.h"

namespace wd::forge {

struct Visitor {
  std::string worker;   // empty: $WARPFORGE_WORKER, else "guest"
  std::string problem;  // empty: the planner's choice for `next`, and the present turn's for `submit`
};

struct Orders {
  std::vector<Attempt> news;  // verdicts that the worker has not seen: pass each to Ledger::mark_told
  std::optional<WorkerRecord> turn;
  fs::path folder;
  std::string why_none;
};

Orders next_orders(Run& run, const Visitor& visitor, const std::string& language);

// Queues the file and waits for its verdict. If no live run serves the queue, this process does.
Admission submit_file(Run& run, const Visitor& visitor, const fs::path& file, const std::string& note,
                      const std::stop_token& stop);

void withdraw_attempt(Run& run, const Visitor& visitor, Id attempt);

}  // namespace wd::forge
