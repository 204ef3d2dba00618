#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "base/error.h"
#include "forge/judge/compiler.h"
#include "forge/judge/device.h"
#include "forge/judge/verdict.h"
#include "forge/problem/problem.h"

namespace wd::forge {

// Runs its argument while nothing else uses the device.
using Exclusively = std::function<void(const std::function<void()>&)>;

// Other programs kept the device busy for longer than the judge would wait.
class BusyHost : public Error {
 public:
  explicit BusyHost(const std::string& cause) : Error(ErrorKind::kDevice, cause) {}
};

// Whether WARPFORGE_LOAD=ignore.
bool load_is_ignored();

struct JudgeOptions {
  Device device = Device::kCpu;
  std::string gpu;  // CUDA_VISIBLE_DEVICES for this judge's processes; empty: as inherited
  fs::path cache_dir = default_cache_dir();
  bool compiled_baseline = true;  // also time torch.compile of the reference, unless the problem names a baseline
  bool counters = false;          // on a GPU, also read the hardware's counters of a candidate that passes
  bool stop_at_failure = false;   // leave out the workloads after the first that fails
  int min_calls = 10;             // timed calls for each workload: at least this many,
  int max_calls = 50;             // and up to this many
  double timing_seconds = 1;      // while this lasts
  double timeout_seconds = 120;   // for loading a candidate, and for its calls on one workload
  double wait_seconds = 120;      // for an idle device, on one workload
  bool ignore_load = load_is_ignored();
  std::uint64_t max_memory_bytes = std::uint64_t{16} << 30;
  std::stop_token stop;                             // judge() then throws wd::Error
  std::function<void(const Trace&)> on_trace;       // called as each workload ends
  std::function<void(const std::string&)> on_wait;  // told why, when a wait is long
  Exclusively alone;                                // for judges that share a device: see lanes.h
};

struct Contender {
  Solution solution;
  Build build;
  Verdict earlier;                                  // on the first workloads, which are not judged again
  std::function<void(const Verdict&)> on_progress;  // given the verdict so far, as each workload ends
};

// Keeps one reference process, which takes seconds to start, for any number of problems and candidates: make one
// Judge for each device. Threads may share it: they compile side by side, and take turns on the device.
class Judge {
 public:
  explicit Judge(JudgeOptions options);
  Judge(const Judge&) = delete;
  Judge& operator=(const Judge&) = delete;
  ~Judge();

  // Whatever a candidate does comes back as a verdict. A fault of the host or a missing data file throws wd::Error.
  Verdict judge(const Problem& problem, const Solution& solution);
  Verdict judge(const Problem& problem, const Solution& solution, const Build& build);
  // A verdict for each. They share every draw of inputs, its answer and the baseline's time, and take turns.
  std::vector<Verdict> judge(const Problem& problem, const std::vector<Contender>& heat);

  // Fills torch.compile's cache for the problem's baseline, and times nothing.
  void compile_baseline(const Problem& problem);

 private:
  class Session;
  std::unique_ptr<Session> session_;
};

// The verdict on a candidate that did not build, for a host that only compiles.
Verdict compile_failure(const Problem& problem, const Solution& solution, const Build& build);

}  // namespace wd::forge
