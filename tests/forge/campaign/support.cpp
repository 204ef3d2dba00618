#include "forge/campaign/support.h"

#include "forge/campaign/report/terminal.h"
#include "forge/system/text.h"

namespace wd::forge {
namespace {

constexpr std::string_view kTimeMarker = "kTakes = ";

// Tests run side by side, and assert no time. The programs that they start inherit this.
const int kLoadIsIgnored = setenv("WARPFORGE_LOAD", "ignore", 1);

class FakeExecutor : public Executor {
 public:
  explicit FakeExecutor(std::atomic<int>& judged) : judged_(judged) {}

  [[nodiscard]] int slots() const override { return 4; }

  std::optional<Verdict> judge(const Job& job) override {
    ++judged_;
    const std::string& source = job.solution.sources.at(0).content;
    const std::size_t marker = source.find(kTimeMarker);
    std::vector<std::string> workloads;
    for (const Workload& workload : job.problem.workloads) workloads.push_back(workload.uuid);
    return verdict_of(workloads,
                      {marker == std::string::npos ? 0 : std::stod(source.substr(marker + kTimeMarker.size()))});
  }

 private:
  std::atomic<int>& judged_;
};

}  // namespace

const char* const kDoubler = R"(#include <warpforge.h>
extern "C" void run(const wf_call* call) {
  const float* x = (const float*)call->inputs[0].data;
  float* y = (float*)call->outputs[0].data;
  for (int64_t i = 0; i < call->outputs[0].elements; ++i) y[i] = 2 * x[i];
}
)";

std::string error_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

fs::path write_problem(const fs::path& folder, const ProblemText& text) {
  const std::string reference = replace_all(replace_all(text.reference, "\"", "\\\""), "\n", "\\n");
  write_file(folder / "definition.json", fmt::format(R"({{"name": "example", {}, "reference": "{}",
                              "axes": {{"M": {{"type": "var"}}, "N": {{"type": "var"}}, "K": {{"type": "var"}}}}}})",
                                                     text.tensors, reference));
  std::string workloads;
  for (std::size_t i = 0; i < text.workloads.size(); ++i) {
    workloads += fmt::format("{{\"uuid\": \"w{}\", {}}}\n", i, text.workloads[i]);
  }
  write_file(folder / "workload.jsonl", workloads);
  write_file(folder / "warpforge.json", R"({"version": 1, "baseline": "eager"})");
  return folder;
}

std::string kernel_taking(double latency_ms) {
  return fmt::format("constexpr double {}{};\nextern \"C\" void run(const void*) {{}}\n", kTimeMarker, latency_ms);
}

CampaignTest::CampaignTest() {
  write_problem(problems_ / "double");
  options_.executor = [this](const forge::Run&, const std::stop_token&) {
    return std::make_unique<FakeExecutor>(judged_);
  };
}

Conclusion CampaignTest::run_with(const std::string& config) {
  Config parsed = parse_config(config, scratch_.path() / "config.json");
  if (parsed.executor.device == "auto") parsed.executor.device = "cpu";
  forge::Run run(out_, std::move(parsed));
  options_.problems = survey_problems(problems_, out_);
  return run_campaign(run, options_);
}

std::vector<Attempt> CampaignTest::attempts(Id track) { return forge::Run(out_).ledger().attempts_of(track); }

std::string CampaignTest::events() {
  forge::Run run(out_);
  std::string text;
  for (const Event& event : run.ledger().events_after(0)) text += describe_event(run.ledger(), event);
  return text;
}

}  // namespace wd::forge
