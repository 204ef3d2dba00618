// The options of every command that judges.
#pragma once

#include "forge/cli/command.h"
#include "forge/judge/batch.h"

namespace wd::forge {

struct JudgingSettings {
  std::string baseline = "best";
  int calls = JudgeOptions{}.max_calls;
  double timeout = JudgeOptions{}.timeout_seconds;
  double memory_gib = static_cast<double>(JudgeOptions{}.max_memory_bytes >> 30);
  double wait = JudgeOptions{}.wait_seconds;
  bool counters = false;
  bool fail_fast = false;
  bool json = false;
  BatchOptions batch;
  bool prepare = false;
  bool pause = false;
};

void add_judging_arguments(Arguments& arguments, JudgingSettings& settings);
void add_batch_arguments(Arguments& arguments, JudgingSettings& settings);
JudgeOptions options_from(const JudgingSettings& settings);
// Its table, and what it used of the device if that was asked for.
std::string describe(const Verdict& verdict, const JudgingSettings& settings);

// `arch` is as --arch gives it: sm_90a, cpu, or empty for this host's device.
Target target_named(const std::string& arch);

// Judges the batch and prints its verdicts, or with --prepare only makes ready for that.
void work_on_batch(const fs::path& batch, const JudgingSettings& settings);

// Throws if there is no sandbox, and warns if the user has chosen to do without.
void check_sandbox();

void print(const std::string& text);
void warn(const std::string& text);

}  // namespace wd::forge
