// Judges on this host: one Judge for each device, which times one candidate at a time.
#include <algorithm>

#include "base/error.h"
#include "forge/campaign/executors/executor.h"

namespace wd::forge {
namespace {

// While one candidate is on a GPU the next ones compile. On the CPU, a compiler would disturb the timing.
constexpr int kSlotsForEachGpu = 4;

class LocalExecutor : public Executor {
 public:
  LocalExecutor(const ExecutorConfig& config, Device device, const std::stop_token& stop) {
    JudgeOptions options = config.judge;
    options.device = device;
    options.stop_at_failure = true;
    options.stop = stop;
    for (const std::string& gpu : config.gpus.empty() ? std::vector<std::string>{""} : config.gpus) {
      const std::string& name = device_facts(device, gpu).name;
      require(hardware_.empty() || hardware_ == name, "GPU {} ({}) is not of the first one's kind ({})", gpu, name,
              hardware_);
      hardware_ = name;
      options.gpu = gpu;
      judges_.push_back(std::make_unique<Judge>(options));
    }
    const int usual = device == Device::kCuda ? kSlotsForEachGpu * static_cast<int>(judges_.size()) : 1;
    slots_ = config.parallel > 0 ? config.parallel : usual;
    jobs_.resize(judges_.size());
  }

  [[nodiscard]] int slots() const override { return slots_; }
  [[nodiscard]] std::string hardware() const override { return hardware_; }

  std::optional<Verdict> judge(const Job& job) override {
    const Booking booking(*this);
    return judges_[booking.device]->judge(job.problem, job.solution);
  }

 private:
  // A place on the device with the fewest jobs.
  struct Booking {
    explicit Booking(LocalExecutor& owner) : executor(owner) {
      const std::lock_guard lock(executor.mutex_);
      device = std::ranges::min_element(executor.jobs_) - executor.jobs_.begin();
      ++executor.jobs_[device];
    }
    Booking(const Booking&) = delete;
    Booking& operator=(const Booking&) = delete;
    ~Booking() {
      const std::lock_guard lock(executor.mutex_);
      --executor.jobs_[device];
    }
    LocalExecutor& executor;
    std::size_t device = 0;
  };

  std::vector<std::unique_ptr<Judge>> judges_;
  int slots_ = 1;
  std::string hardware_;
  std::mutex mutex_;
  std::vector<int> jobs_;
};

}  // namespace

std::unique_ptr<Executor> make_local_executor(const Run& run, const std::stop_token& stop) {
  return std::make_unique<LocalExecutor>(run.config().executor, run.target().device, stop);
}

}  // namespace wd::forge
