// A folder of problems and built candidates, to be judged on another host that needs no network:
//   problems/DIGEST/   jobs/ID/{job.json, solution.json, candidate.so}   verdicts/ID.jsonl
#pragma once

#include <functional>
#include <map>
#include <string>

#include "forge/judge/judge.h"

namespace wd::forge {

// Compiles, and adds the job unless that fails. `id` is made of letters, digits, '.', '_' and '-'; adding one again
// replaces it. A library that does not fit the judging host's torch or processor is built again there.
Build add_to_batch(const fs::path& batch, const std::string& id, const Problem& problem, const Solution& solution,
                   const Target& target, const CompileOptions& options = {});

// An id that differs for each problem and solution, and shows their names.
std::string job_name(const Problem& problem, const Solution& solution);

struct BatchOptions {
  int lanes = 1;                   // heats that are set up side by side; each lane has a reference process
  std::vector<std::string> first;  // problems whose names start so go first, in this order
  std::function<void()> on_ready;  // called before the first timed call, while every lane stands still
  std::function<void(const std::string& id, const Verdict&)> on_verdict;  // called by one thread at a time
};

// Judges every job that has no verdict yet, on the device that it was built for (`options.device` is ignored). The
// jobs of one problem are judged together, in heats. A heat that was stopped goes on after its last whole workload.
void judge_batch(const fs::path& batch, const JudgeOptions& options, const BatchOptions& how = {});

// The part of that which needs no idle device: builds what must be built here, and compiles the baselines.
void prepare_batch(const fs::path& batch, const JudgeOptions& options, const BatchOptions& how = {});

bool has_job(const fs::path& batch, const std::string& id);

// By job id.
std::map<std::string, Verdict> read_batch_verdicts(const fs::path& batch);

}  // namespace wd::forge
