#include "measure/floor.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "measure/statistics.h"

namespace wd::measure {

double read_floor(Device& device, std::span<const uint8_t> pool, size_t bytes, Repeats repeats, bool overlap) {
  require(bytes > 0 && bytes <= pool.size(), "cannot read {} bytes from a pool of {}", bytes, pool.size());
  const int parts = static_cast<int>(std::min<size_t>(pool.size() / bytes, repeats.calls));
  const size_t stride = pool.size() / parts / kMemoryAlignment * kMemoryAlignment;
  // Whole rounds, so that the start of a replay is as cold as its middle.
  const int calls = round_up(repeats.calls, parts);
  const auto time_of = [&](int shape, int replays) {
    return median(device.time(
        {calls, replays}, [&](int call) { device.read(pool.subspan(call % parts * stride, bytes), shape, overlap); }));
  };

  std::vector<double> trials(device.read_shapes());
  for (int shape = 0; shape < device.read_shapes(); ++shape) trials[shape] = time_of(shape, 1);
  // The winner is timed afresh: the least of several noisy times is too low.
  return time_of(static_cast<int>(std::ranges::min_element(trials) - trials.begin()), repeats.replays);
}

double read_ceiling(Device& device) {
  constexpr size_t kLeastBytes = size_t{128} << 20;
  const size_t bytes = round_up(std::max(kLeastBytes, 4 * device.cold_distance()), kMemoryAlignment);
  const Memory memory = device.allocate(2 * bytes);
  const std::span pool(memory.get(), 2 * bytes);
  Palette palette{};
  Random random(0);
  for (uint32_t& word : palette) word = static_cast<uint32_t>(random.bits());
  device.fill(pool, palette, 0);
  return static_cast<double>(bytes) / read_floor(device, pool, bytes, {.calls = 2, .replays = 3}) * 1e6;
}

}  // namespace wd::measure
