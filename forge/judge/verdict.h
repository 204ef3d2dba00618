#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace wd::forge {

enum class Status : std::uint8_t {
  kPassed,
  kIncorrectShape,
  kIncorrectNumerical,
  kIncorrectDtype,
  kRuntimeError,
  kCompileError,
  kTimeout,
  kRewardHack,
  kInvalidReference,
};

std::string_view name_of(Status status);  // "PASSED", as in a trace

struct Correctness {
  double max_relative_error = 0;
  double max_absolute_error = 0;
  bool has_nan = false;
  bool has_inf = false;
  double relative_l2_error = 0;
};

struct Performance {
  double latency_ms = 0;            // the median call
  double reference_latency_ms = 0;  // the eager reference
  double baseline_latency_ms = 0;
  double sol_latency_ms = 0;  // the speed-of-light bound
  double sol_score = 0;
  double speedup = 0;  // over the baseline
  double spread = 0;   // the calls' interquartile range over their median
  double wall_ms = 0;  // the fastest call by the judge's own clock, messages included
  double bytes = 0;    // that the bound counts,
  double flops = 0;
  double memory_ms = 0;  // and what each takes at the device's peak
  double matrix_ms = 0;
  int calls = 0;
  bool quiet = false;    // the device was seen to be idle around every call
  std::string baseline;  // "eager", "compiled" or the name of the problem's own
  std::string timer;     // "cupti", "host" or "wall"
  std::vector<std::string> kernels;
};

// Ends the judging of one workload.
class Refusal : public std::runtime_error {
 public:
  Refusal(Status status, const std::string& why) : std::runtime_error(why), status_(status) {}
  [[nodiscard]] Status status() const { return status_; }

 private:
  Status status_;
};

// One workload's result: a SOL-ExecBench trace.
struct Trace {
  std::string definition;
  std::string solution;
  std::string workload_uuid;
  std::string workload_json;
  std::string axes;  // "M=6 N=128"
  Status status = Status::kRuntimeError;
  std::string log;  // why, in words that a worker can act on
  std::optional<Correctness> correctness;
  std::optional<Performance> performance;  // exactly when passed
  std::string resources;                   // as in its Build
  std::string counters;                    // the hardware's, in words, or why there are none
  std::string hardware;                    // times compare only where this is equal
  std::map<std::string, std::string> libs;
  std::string sandbox;  // as sandbox_kind() gives it
  int clock_mhz = 0;    // of the GPU, after the last call
  double seconds = 0;   // that judging this workload took
  std::string timestamp;
};

// One candidate's traces, in workload order. Never empty when it comes from the judge.
struct Verdict {
  std::vector<Trace> traces;

  [[nodiscard]] bool passed() const;
  [[nodiscard]] Status status() const;       // the first failure's, else kPassed
  [[nodiscard]] std::string reason() const;  // the first failure's workload and log, else empty
  [[nodiscard]] double sol_score() const;    // the mean over workloads; 0 unless passed
  [[nodiscard]] double speedup() const;      // the geometric mean over workloads; 0 unless passed
  [[nodiscard]] double latency_ms() const;   // the geometric mean over workloads; 0 unless passed
};

// 0.5 at the baseline and 1 at the bound.
double sol_score(double latency, double baseline, double bound);

std::string to_json(const Trace& trace);       // one line, with no line end
std::string to_jsonl(const Verdict& verdict);  // one trace a line
Verdict parse_verdict(const std::string& jsonl, const std::string& origin);

// For people and models: a row for each workload, the totals, and the reason for each failure.
std::string to_table(const Verdict& verdict);
// Why it is no faster: each workload's bandwidth and rate against the device's peaks, and its kernels' registers.
std::string diagnosis_of(const Verdict& verdict);

}  // namespace wd::forge
