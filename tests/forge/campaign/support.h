#pragma once

#include <gmock/gmock.h>

#include <atomic>
#include <functional>
#include <string>

#include "base/error.h"
#include "forge/campaign/campaign.h"
#include "forge/campaign/simulation.h"

namespace wd::forge {

using ::testing::HasSubstr;
using ::testing::Not;

// The message of what `body` throws.
std::string error_of(const std::function<void()>& body);

struct ProblemText {
  std::string tensors = R"("inputs": {"x": {"shape": ["M", "N"], "dtype": "float32"}},
                           "outputs": {"y": {"shape": ["M", "N"], "dtype": "float32"}})";
  std::string reference = "def run(x):\n    return x * 2\n";
  std::vector<std::string> workloads = {R"("axes": {"M": 5, "N": 333, "K": 1}, "inputs": {"x": {"type": "random"}})"};
};

// With the variable axes M, N and K, the eager baseline, and workloads named w0, w1 and so on.
fs::path write_problem(const fs::path& folder, const ProblemText& text = {});

// Right for the default problem.
extern const char* const kDoubler;

// A kernel that FakeExecutor times at `latency_ms`.
std::string kernel_taking(double latency_ms);

// A folder of problems, and a run's folder beside it.
class CampaignTest : public ::testing::Test {
 protected:
  CampaignTest();

  // With a judge that reads a candidate's time off its source, unless `options_` has been given another.
  Conclusion run_with(const std::string& config);
  std::vector<Attempt> attempts(Id track = 1);
  std::string events();

  TempDir scratch_;
  fs::path problems_ = scratch_.path() / "problems";
  fs::path out_ = scratch_.path() / "run";
  CampaignOptions options_;
  std::atomic<int> judged_ = 0;
};

}  // namespace wd::forge
