// What a worker is told: the protocol, its task, and the verdicts on its candidates. All of it is markdown.
#pragma once

#include <string>
#include <vector>

#include "forge/campaign/run.h"

namespace wd::forge {

inline constexpr std::size_t kNoLimit = std::size_t{1} << 30;

// Copies the protocol and the reference documents into the run's folder, so that a bad path is reported at the start
// and every worker reads the same. Throws wd::Error, naming the file.
void install_documents(const Run& run);

std::string protocol_of(const Run& run);
// The reference documents for a track's language; those for every language if it has none.
std::vector<Source> references_for(const Run& run, const std::string& language);

// The problem, its baseline, the best kernel, the attempts so far and lessons from similar problems, in about
// `max_bytes` at most.
std::string task_for(Run& run, const Track& track, std::size_t max_bytes = kNoLimit);

// An attempt's outcome, its verdict's table, and what it uses of the device.
std::string feedback_on(Run& run, const Attempt& attempt);

// Fills the worker's folder, and returns its path: PROTOCOL.md, TASK.md, problem/, best/ATTEMPT/ and references/.
fs::path prepare_work_folder(Run& run, const WorkerRecord& worker);

// solution.json, and each source under src/.
std::map<fs::path, std::string> files_of(const Solution& solution);

}  // namespace wd::forge
