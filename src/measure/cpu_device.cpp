#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <fstream>
#include <map>
#include <sstream>
#include <utility>

#include "base/cores.h"
#include "base/error.h"
#include "base/load.h"
#include "measure/device.h"
#include "measure/stopwatch.h"
#include "measure/thread_team.h"

namespace wd::measure {
namespace {

constexpr size_t kLineBytes = 64;
constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kAssumedCacheBytes = size_t{64} << 20;
constexpr std::array<size_t, 3> kStreamsPerThread{1, 4, 8};

// What follows the colon on the first line that starts with `key`, or "".
std::string field_of(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return line.substr(std::min(line.size(), line.find(':') + 2));
  }
  return "";
}

// The second- and third-level caches of all cores together.
size_t total_cache_bytes() {
  std::map<std::pair<int, std::string>, size_t> caches;
  for (int64_t core = 0; core < sysconf(_SC_NPROCESSORS_CONF); ++core) {
    for (const int index : {2, 3}) {
      const std::string folder =
          "/sys/devices/system/cpu/cpu" + std::to_string(core) + "/cache/index" + std::to_string(index);
      std::string sharers;
      size_t kibibytes = 0;
      std::ifstream(folder + "/shared_cpu_list") >> sharers;
      std::ifstream(folder + "/size") >> kibibytes;
      caches[{index, sharers}] = kibibytes << 10;
    }
  }
  size_t total = 0;
  for (const auto& cache : caches) total += cache.second;
  return total == 0 ? kAssumedCacheBytes : total;
}

// One load brings in a whole line, so this moves every byte with the fewest instructions.
uint8_t touch_lines(const uint8_t* data, size_t lines, size_t streams) {
  const size_t run = lines / streams;
  uint8_t sum = 0;
  for (size_t line = 0; line < run; ++line) {
    for (size_t stream = 0; stream < streams; ++stream) sum ^= data[(stream * run + line) * kLineBytes];
  }
  for (size_t line = run * streams; line < lines; ++line) sum ^= data[line * kLineBytes];
  return sum;
}

Memory allocate_on_host(size_t bytes) {
  const size_t alignment = bytes < kHugePageBytes ? kMemoryAlignment : kHugePageBytes;
  const size_t padded = round_up(std::max<size_t>(bytes, 1), alignment);
  Memory memory(static_cast<uint8_t*>(std::aligned_alloc(alignment, padded)), [](uint8_t* data) { std::free(data); });
  if (!memory) fail(ErrorKind::kDevice, "could not allocate {} bytes", bytes);
  if (alignment == kHugePageBytes) madvise(memory.get(), padded, MADV_HUGEPAGE);
  return memory;
}

// The time that other processes have had on this one's cores.
double others_seconds() {
  std::ostringstream stat;
  stat << std::ifstream("/proc/stat").rdbuf();
  return busy_core_seconds(stat.str()) - static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : team_(threads) {}

  [[nodiscard]] std::string name() const override {
    const std::string model = field_of("/proc/cpuinfo", "model name");
    return (model.empty() ? "CPU" : model) + ", " + std::to_string(team_.size()) +
           (team_.size() == 1 ? " thread" : " threads");
  }
  [[nodiscard]] void* stream() const override { return nullptr; }
  [[nodiscard]] size_t free_bytes() const override {
    const std::string kibibytes = field_of("/proc/meminfo", "MemAvailable");
    return kibibytes.empty() ? SIZE_MAX : std::stoull(kibibytes) << 10;
  }
  [[nodiscard]] size_t cold_distance() const override { return 0; }

  Memory allocate(size_t bytes) override { return allocate_on_host(bytes); }
  void copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

  void fill(std::span<uint8_t> data, const Palette& palette, uint64_t seed) override {
    auto* words = reinterpret_cast<uint32_t*>(data.data());
    share_out(data.size() / 16, [&](size_t first, size_t end) {
      for (size_t index = first; index < end; ++index) draw_vector(palette.data(), seed, index, words + 4 * index);
    });
  }

  std::vector<double> time(Repeats repeats, const std::function<void(int)>& call) override {
    call(0);
    std::vector<double> times(repeats.replays);
    for (double& microseconds : times) {
      for (int index = 0; index < repeats.calls; ++index) {
        empty_caches();
        const Stopwatch stopwatch;
        call(index);
        microseconds += stopwatch.microseconds() / repeats.calls;
      }
    }
    return times;
  }

  bool was_busy() override {
    constexpr double kIdleCores = 0.1;
    constexpr double kCountingError = 0.02;  // two of /proc/stat's steps
    const double before = std::exchange(others_seconds_, others_seconds());
    const double seconds = std::exchange(since_asked_, {}).seconds();
    return others_seconds_ - before > (harmless_load(team_.size()) + kIdleCores) * seconds + kCountingError;
  }

  [[nodiscard]] int read_shapes() const override { return kStreamsPerThread.size(); }
  void read(std::span<const uint8_t> data, int shape, bool /*overlap*/) override {
    const size_t streams = kStreamsPerThread.at(shape);
    share_out(ceil_div(data.size(), kLineBytes), [&](size_t first, size_t end) {
      sink_ ^= touch_lines(data.data() + first * kLineBytes, end - first, streams);
    });
  }

 private:
  void share_out(size_t items, const std::function<void(size_t, size_t)>& work) {
    const size_t members = team_.size();
    team_.run([&](size_t member) { work(items * member / members, items * (member + 1) / members); });
  }

  void empty_caches() {
    if (!ballast_) {
      ballast_bytes_ = kColdCacheMultiple * total_cache_bytes();
      ballast_ = allocate_on_host(ballast_bytes_);
      std::memset(ballast_.get(), 1, ballast_bytes_);  // untouched pages would all be the one zero page
    }
    read({ballast_.get(), ballast_bytes_}, 1, false);
  }

  ThreadTeam team_;
  Stopwatch since_asked_;
  double others_seconds_ = others_seconds();
  Memory ballast_{nullptr, nullptr};
  size_t ballast_bytes_ = 0;
  std::atomic<uint8_t> sink_;  // keeps the loads from being optimised away
};

}  // namespace

std::unique_ptr<Device> open_cpu(int threads) {
  return std::make_unique<CpuDevice>(threads > 0 ? threads : usable_cores());
}

}  // namespace wd::measure
