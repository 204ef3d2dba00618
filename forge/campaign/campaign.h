// `warpforge run`: enrols the problems, and keeps the workers and the executor going until the work or a budget ends.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "forge/campaign/executors/executor.h"
#include "forge/campaign/workers/worker.h"

namespace wd::forge {

struct CampaignOptions {
  std::vector<ProblemRecord> problems;
  bool start_workers = true;
  std::stop_token stop;
  std::function<void()> on_progress;  // called several times a second
  std::function<std::unique_ptr<Executor>(const Run&, const std::stop_token&)> executor = make_executor;
  std::function<std::unique_ptr<Worker>(const TeamConfig&)> worker = make_worker;
};

struct Conclusion {
  std::string reason;
  bool gave_up = false;  // every worker retired, none gave a candidate, or nothing could be judged
};

Conclusion run_campaign(Run& run, const CampaignOptions& options);

// Every problem under `root`, but for the copies in `run_folder`. One that does not load is listed with its fault.
std::vector<ProblemRecord> survey_problems(const fs::path& root, const fs::path& run_folder);

}  // namespace wd::forge
