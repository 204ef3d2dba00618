#include "forge/cli/judging.h"

#include <poll.h>
#include <unistd.h>

#include <cstdio>

#include "base/error.h"
#include "forge/system/sandbox.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

void await_line() {
  constexpr int kTickMs = 50;
  fmt::print(stderr, "Ready. Press Enter once the device is idle.\n");
  pollfd input = {STDIN_FILENO, POLLIN, 0};
  for (char last = 0; last != '\n' && !interruption().stop_requested();) {
    if (poll(&input, 1, kTickMs) > 0 && read(STDIN_FILENO, &last, 1) <= 0) return;
  }
}

}  // namespace

void add_judging_arguments(Arguments& arguments, JudgingSettings& settings) {
  arguments.add("--json", settings.json, "Print one SOL-ExecBench trace a line");
  arguments.add("--baseline", settings.baseline, "best: the faster of the eager and the compiled reference",
                {"best", "eager"});
  arguments.add("--calls", settings.calls, "The most timed calls for each workload");
  arguments.add("--timeout", settings.timeout, "Seconds for loading a candidate, and for each workload");
  arguments.add("--wait", settings.wait, "Seconds to wait for an idle device, on each workload");
  arguments.add("--memory", settings.memory_gib, "GiB of host memory that a candidate may use");
  arguments.add("--counters", settings.counters, "On a GPU, also read the hardware's counters");
  arguments.add("--fail-fast", settings.fail_fast, "Stop at a candidate's first failing workload");
}

void print(const std::string& text) {
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

void warn(const std::string& text) { std::fputs(fmt::format("warpforge: {}\n", text).c_str(), stderr); }

void check_sandbox() {
  if (sandbox_kind() == kUnconfined)
    warn("with WARPFORGE_SANDBOX=seccomp, problems and candidates can reach your files");
}

JudgeOptions options_from(const JudgingSettings& settings) {
  require(settings.calls >= 1 && settings.calls <= 100000, "--calls must be from 1 to 100000, not {}", settings.calls);
  require(settings.timeout > 0 && settings.timeout <= 1e6, "--timeout must be over 0 and at most 1e6, not {}",
          settings.timeout);
  require(settings.memory_gib >= 0.01 && settings.memory_gib <= 1e6, "--memory must be from 0.01 to 1e6, not {}",
          settings.memory_gib);
  require(settings.wait >= 0, "--wait must be 0 or more, not {}", settings.wait);
  JudgeOptions options;
  options.wait_seconds = settings.wait;
  options.on_wait = warn;
  options.compiled_baseline = settings.baseline == "best";
  options.max_calls = settings.calls;
  options.timeout_seconds = settings.timeout;
  options.max_memory_bytes = static_cast<std::uint64_t>(settings.memory_gib * 0x1p30);
  options.counters = settings.counters;
  options.stop_at_failure = settings.fail_fast;
  options.stop = interruption();
  options.on_trace = [json = settings.json](const Trace& trace) {
    if (json) print(to_json(trace) + "\n");
    if (!json && isatty(STDERR_FILENO) != 0) {
      fmt::print(stderr, "{} {}\n", printable(trace.workload_uuid), name_of(trace.status));
    }
  };
  check_sandbox();
  return options;
}

std::string describe(const Verdict& verdict, const JudgingSettings& settings) {
  return to_table(verdict) + (settings.counters ? diagnosis_of(verdict) : "");
}

void add_batch_arguments(Arguments& arguments, JudgingSettings& settings) {
  arguments.add("--lanes", settings.batch.lanes, "Problems to set up side by side; one is timed at a time");
  arguments.add("--first", settings.batch.first, "Problems whose names start so go first; may be repeated");
  arguments.add("--prepare", settings.prepare, "Only build candidates and compile baselines, for a later call");
  arguments.add("--pause", settings.pause, "Once the first heats are set up, wait for a line on standard input");
}

Target target_named(const std::string& arch) {
  if (arch.empty()) return device_facts(resolve_device("auto")).target;
  return arch == "cpu" ? Target{} : Target{Device::kCuda, arch};
}

void work_on_batch(const fs::path& batch, const JudgingSettings& settings) {
  BatchOptions how = settings.batch;
  require(how.lanes >= 1 && how.lanes <= 64, "--lanes must be from 1 to 64, not {}", how.lanes);
  how.on_verdict = [&](const std::string& id, const Verdict& verdict) {
    if (!settings.json) print(fmt::format("{}\n{}\n", id, describe(verdict, settings)));
  };
  if (settings.pause) how.on_ready = await_line;
  (settings.prepare ? prepare_batch : judge_batch)(batch, options_from(settings), how);
}

}  // namespace wd::forge
