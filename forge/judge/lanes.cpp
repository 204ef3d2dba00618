#include "forge/judge/lanes.h"

#include <barrier>
#include <future>
#include <mutex>
#include <vector>

namespace wd::forge {
namespace {

// Runs `last` even if `work` throws.
void finally(const std::function<void()>& work, const std::function<void()>& last) {
  try {
    work();
  } catch (...) {
    last();
    throw;
  }
  last();
}

}  // namespace

void run_lanes(std::size_t count, const std::function<void(const Exclusively&)>& lane) {
  std::barrier step(static_cast<std::ptrdiff_t>(count));
  std::mutex device;
  const Exclusively alone = [&](const std::function<void()>& timing) {
    step.arrive_and_wait();
    finally(
        [&] {
          const std::scoped_lock lock(device);
          timing();
        },
        [&] { step.arrive_and_wait(); });
  };
  std::vector<std::future<void>> threads(count);
  for (std::future<void>& thread : threads) {
    thread = std::async(std::launch::async, [&] { finally([&] { lane(alone); }, [&] { step.arrive_and_drop(); }); });
  }
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace wd::forge
