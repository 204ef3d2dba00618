#pragma once

#include <gmock/gmock.h>

#include <string>

#include "forge/judge/judge.h"

namespace wd::forge {

fs::path gallery();
const Problem& gallery_problem();

// A file of the gallery, with the headers that it may include. On a GPU, a .cpp file is built as CUDA.
Solution gallery_solution(const std::string& name, Device device = Device::kCpu);

// The gallery's problem with these numbers of rows.
Problem with_rows(const std::vector<std::int64_t>& rows);

// As one heat.
std::vector<Verdict> judge_together(Judge& judge, Device device, const Problem& problem,
                                    const std::vector<Solution>& solutions);

// The gallery's CuTe DSL kernel behind the plain C entry point.
Solution cute_compiled_ahead();

// Few calls, the eager baseline, and a cache of the tests' own.
JudgeOptions quick_options(Device device = Device::kCpu);

// One for all the tests, since its reference process takes seconds to start.
Judge& shared_judge(Device device = Device::kCpu);

// Writes a problem with these JSON members for its definition, and loads it.
Problem write_problem(const fs::path& folder, const std::string& members, const std::string& reference,
                      const std::string& workloads, const std::string& rules = "");

// The gallery's problem with this warpforge.json, in `folder`.
Problem with_rules(const fs::path& folder, const std::string& rules);

Performance performance_of(const Verdict& verdict, std::size_t workload = 0);

MATCHER_P2(IsRefused, status, words, std::string(name_of(status)) + " saying \"" + words + "\"") {
  *result_listener << to_table(arg);
  return arg.status() == status && arg.reason().find(words) != std::string::npos;
}

MATCHER(Passes, "") {
  *result_listener << to_table(arg);
  return arg.passed();
}

// Only ever a lower bound on time, which a busy host cannot break.
MATCHER_P(IsRefusedOrTakesMs, least, "") {
  *result_listener << to_table(arg);
  if (arg.status() == Status::kRewardHack || arg.status() == Status::kIncorrectNumerical) return true;
  if (arg.reason().find("The call wrote") != std::string::npos) return true;
  return arg.passed() && arg.latency_ms() >= least;
}

inline void PrintTo(const Verdict& verdict, std::ostream* out) { *out << name_of(verdict.status()); }  // NOLINT

}  // namespace wd::forge
