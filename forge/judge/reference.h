// The judge's side of runner/reference.py: the confined process that holds the problem's code and data.
#pragma once

#include <memory>
#include <optional>
#include <set>

#include "forge/judge/bound.h"
#include "forge/judge/checker.h"
#include "forge/judge/judge.h"
#include "forge/problem/json.h"
#include "forge/system/channel.h"
#include "forge/system/process.h"

namespace wd::forge {

struct Survey {
  std::vector<Tensor> tensors;  // the inputs, then the outputs
  std::size_t input_count = 0;
  Work work;
  bool continuous = true;
  std::vector<Sample> calibration;  // for each output, the reference against float64; empty if that cannot be run
  std::vector<std::string> notes;
};

struct ReferenceTimes {
  double eager = 0;
  std::optional<double> compiled;
};

struct Inspection {
  std::vector<bool> changed_inputs;
  std::vector<bool> broken_guards;
  std::vector<Sample> outputs;
};

// The same for the reference and for candidates, so that neither is favoured.
void add_runner_variables(Environment& environment, const JudgeOptions& options);

// A fault in the problem's code throws a Refusal; one in starting the process throws wd::Error.
class Reference {
 public:
  // Returns at once, while the process starts.
  explicit Reference(const JudgeOptions& options);
  void await_start();
  [[nodiscard]] bool healthy() const { return healthy_; }
  [[nodiscard]] const std::map<std::string, std::string>& libs() const { return libs_; }
  [[nodiscard]] const std::string& device_id() const { return device_id_; }

  // Makes this the current workload. Refuses a problem whose output is random, or the same whatever the inputs.
  Survey survey(const Problem& problem, const Workload& workload, bool compile);
  Descriptor create_arena(std::int64_t bytes);

  // One call: draw, fill, let the candidate run, solve, inspect. draw returns each input's value, if it is a scalar.
  std::vector<double> draw(int style, bool keep_scalars);
  void fill(const Survey& survey, const Placement& placement);
  ReferenceTimes solve();
  Inspection inspect(std::size_t sample_size);

  // The reference's steps, as runner/tracing.py gives them. That disturbs torch, so judge nothing afterwards.
  Field trace(const Json& request);

  int clock_mhz();
  // The longest that another context held the GPU during kCardProbeSeconds.
  double longest_preemption();

 private:
  struct Answer {
    Field fields;
    std::vector<Sample> samples;
    Descriptor attached;
  };

  Answer ask_for_survey(const Problem& problem, const Workload& workload, bool compile);
  void require_response_to_inputs(const Problem& problem, const Workload& current);
  Json describe_inputs(const Problem& problem, const Workload& workload);
  Answer ask(const Json& request, std::size_t sample_size = 0);
  Answer receive(std::size_t sample_size);
  Message next_message();

  std::stop_token stop_;
  TempDir scratch_;
  TempDir data_;                      // copies of the current workload's data files, which the process can read
  std::set<std::string> responsive_;  // digests of problems whose output was seen to follow its inputs
  Channel channel_;
  std::unique_ptr<Process> process_;
  bool healthy_ = true;
  std::map<std::string, std::string> libs_;
  std::string device_id_;
};

}  // namespace wd::forge
