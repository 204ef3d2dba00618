#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <set>
#include <vector>

#include "base/error.h"
#include "measure/comparison.h"
#include "measure/floor.h"
#include "measure/statistics.h"
#include "measure/thread_team.h"

namespace wd::measure {
namespace {

using testing::Each;
using Values = std::vector<double>;

TEST(Statistics, SummarisesUnsortedValues) {
  const Values values{8, 1, 4, 2};
  EXPECT_DOUBLE_EQ(mean(values), 3.75);
  EXPECT_DOUBLE_EQ(geometric_mean(values), 2 * std::numbers::sqrt2);
  EXPECT_DOUBLE_EQ(median(values), 3);
  EXPECT_DOUBLE_EQ(quantile(values, 0), 1);
  EXPECT_DOUBLE_EQ(quantile(values, 1), 8);
  EXPECT_DOUBLE_EQ(relative_spread(values), (5 - 1.75) / 3);
  EXPECT_DOUBLE_EQ(median(Values{5, 1e9, 4}), 5);
  EXPECT_DOUBLE_EQ(relative_spread(Values{0}), 0);
}

TEST(Statistics, RefusesWhatHasNoAnswer) {
  EXPECT_THROW(mean(Values{}), Error);
  EXPECT_THROW(median(Values{}), Error);
  EXPECT_THROW(quantile(Values{1}, 1.5), Error);
}

TEST(Comparison, GivesRelativeErrorAndCosine) {
  Comparison comparison;
  comparison.add(4, 3);
  comparison.add(3, 4);
  EXPECT_DOUBLE_EQ(comparison.relative_l2(), std::numbers::sqrt2 / 5);
  EXPECT_DOUBLE_EQ(comparison.cosine(), 24.0 / 25);
}

TEST(Comparison, EqualZerosAgree) {
  Comparison comparison;
  comparison.add(0, 0);
  EXPECT_EQ(comparison.relative_l2(), 0);
  EXPECT_EQ(comparison.cosine(), 1);
}

TEST(Comparison, ValuesThatAreNotFiniteNeverPass) {
  for (const double bad : {std::numeric_limits<double>::quiet_NaN(), std::numeric_limits<double>::infinity()}) {
    Comparison comparison;
    comparison.add(1, 1);
    comparison.add(bad, 1);
    EXPECT_FALSE(comparison.relative_l2() <= 1e9);
    EXPECT_FALSE(comparison.cosine() > 0);
  }
}

TEST(Random, IsSplitMix64) { EXPECT_EQ(Random(0).bits(), 0xe220a8397b1dcdafULL); }

TEST(Random, BellHasUnitVariance) {
  Random random(1);
  Values values(20000);
  for (double& value : values) value = random.bell();
  EXPECT_NEAR(mean(values), 0, 0.03);
  for (double& value : values) value *= value;
  EXPECT_NEAR(mean(values), 1, 0.03);
}

TEST(ThreadTeam, RunsEveryMemberOnceARound) {
  ThreadTeam team(3);
  std::vector<int> runs(3);
  for (int round = 0; round < 5; ++round) team.run([&](int member) { ++runs[member]; });
  EXPECT_THAT(runs, Each(5));
}

std::vector<uint32_t> filled(Device& device, uint64_t seed) {
  Palette palette{};
  for (uint32_t index = 0; index < palette.size(); ++index) palette.at(index) = 100 + index % 7;
  std::vector<uint32_t> words(4004);
  const size_t bytes = words.size() * sizeof(uint32_t);
  const Memory memory = device.allocate(bytes);
  device.fill({memory.get(), bytes}, palette, seed);
  device.copy(words.data(), memory.get(), bytes);
  return words;
}

TEST(CpuDevice, FillDependsOnlyOnTheSeed) {
  const std::vector<uint32_t> words = filled(*open_cpu(1), 5);
  EXPECT_THAT(std::set(words.begin(), words.end()), testing::ElementsAre(100, 101, 102, 103, 104, 105, 106));
  EXPECT_EQ(filled(*open_cpu(3), 5), words);
  EXPECT_NE(filled(*open_cpu(1), 6), words);
}

TEST(CpuDevice, TimesEveryCallInEachReplay) {
  std::vector<int> calls;
  const Values times = open_cpu(2)->time({.calls = 2, .replays = 2}, [&](int call) { calls.push_back(call); });
  EXPECT_THAT(calls, testing::ElementsAre(0, 0, 1, 0, 1));  // the first warms up
  EXPECT_EQ(times.size(), 2);
}

std::unique_ptr<Device> gpu_or_null() {
  try {
    return open_cuda();
  } catch (const Error&) {
    return nullptr;
  }
}

TEST(CudaDevice, FillsAsTheCpuDoes) {
  const auto gpu = gpu_or_null();
  if (!gpu) GTEST_SKIP() << "no GPU";
  EXPECT_EQ(filled(*gpu, 5), filled(*open_cpu(1), 5));
}

TEST(CudaDevice, StaysUsableAfterACallThrowsInACapture) {
  const auto gpu = gpu_or_null();
  if (!gpu) GTEST_SKIP() << "no GPU";
  EXPECT_THROW(gpu->time({.calls = 2, .replays = 1}, [](int call) { require(call == 0, "refused"); }), Error);
  constexpr size_t kBytes = 1 << 20;
  const Memory memory = gpu->allocate(kBytes);
  for (const bool overlap : {false, true}) {
    EXPECT_GT(read_floor(*gpu, {memory.get(), kBytes}, 100000, {.calls = 4, .replays = 3}, overlap), 0);
  }
}

// Shape s takes kTimes[s].
class FakeDevice final : public Device {
 public:
  static constexpr std::array<double, 3> kTimes{9, 5, 7};

  [[nodiscard]] std::string name() const override { return "fake"; }
  [[nodiscard]] void* stream() const override { return nullptr; }
  [[nodiscard]] size_t free_bytes() const override { return 0; }
  [[nodiscard]] size_t cold_distance() const override { return 0; }
  Memory allocate(size_t /*bytes*/) override { return {nullptr, nullptr}; }
  void copy(void* /*to*/, const void* /*from*/, size_t /*bytes*/) override {}
  void fill(std::span<uint8_t> /*data*/, const Palette& /*palette*/, uint64_t /*seed*/) override {}
  Values time(Repeats repeats, const std::function<void(int)>& call) override {
    reads_.clear();
    for (int index = 0; index < repeats.calls; ++index) call(index);
    Values times(repeats.replays, kTimes.at(shape_));
    return times;
  }
  [[nodiscard]] int read_shapes() const override { return kTimes.size(); }
  void read(std::span<const uint8_t> data, int shape, bool /*overlap*/) override {
    reads_.push_back(data);
    shape_ = shape;
  }
  [[nodiscard]] const auto& reads() const { return reads_; }

 private:
  std::vector<std::span<const uint8_t>> reads_;
  int shape_ = 0;
};

TEST(Floor, TakesTheBestShapeAndReadsInWholeRounds) {
  FakeDevice device;
  const std::vector<uint8_t> pool(size_t{5} * 1024);
  EXPECT_EQ(read_floor(device, pool, 1000, {.calls = 16, .replays = 3}), 5);
  ASSERT_EQ(device.reads().size(), 20);
  for (size_t call = 0; call < 20; ++call) {
    EXPECT_EQ(device.reads()[call].data(), &pool[call % 5 * 1024]);
    EXPECT_EQ(device.reads()[call].size(), 1000);
  }
  EXPECT_THROW(read_floor(device, pool, pool.size() + 1, {.calls = 1, .replays = 1}), Error);
}

}  // namespace
}  // namespace wd::measure
