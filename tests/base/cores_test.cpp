#include "base/cores.h"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sched.h>

#include <thread>

#include "base/load.h"

namespace wd {
namespace {

TEST(UsableCores, FollowTheAffinityMask) {
  std::jthread([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(usable_cores(), 1);
  }).join();
}

TEST(Load, CountsWorkAndStolenTimeOnOwnCoresOnly) {
  std::jthread([] {
    const int core = sched_getcpu();
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(core, &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    const std::string stat = fmt::format(
        "cpu  9 9 9 9 9 9 9 9\ncpu{} 100 20 3 7000 7000 1 1 25 0 0\ncpu{} 9 9 9 9 9 9 9 9\nctxt 9\n", core, core + 1);
    EXPECT_DOUBLE_EQ(busy_core_seconds(stat), 1.5);
    EXPECT_NEAR(harmless_load(1), 0, 0.01);
    EXPECT_NEAR(harmless_load(0), 1, 0.01);
  }).join();
}

}  // namespace
}  // namespace wd
