// What can be checked of problems/gpu without a GPU. `make forge-suite` judges it.
#include <algorithm>

#include "forge/campaign/support.h"
#include "forge/campaign/workers/worker.h"

namespace wd::forge {
namespace {

using ::testing::IsEmpty;
using ::testing::StartsWith;

std::vector<fs::path> gpu_problems() { return find_problems(WD_SOURCE_DIR "/problems/gpu"); }

TEST(GpuSuite, HeldOutSizesAreNotAmongTheWorkloads) {
  ASSERT_THAT(gpu_problems(), Not(IsEmpty()));
  for (const fs::path& folder : gpu_problems()) {
    const Problem problem = load_problem(folder);
    for (const Workload& held_out : load_held_out(folder).workloads) {
      EXPECT_EQ(std::ranges::count(problem.workloads, held_out.axes, &Workload::axes), 0) << folder << held_out.uuid;
    }
  }
}

TEST(GpuSuite, EveryProblemShipsKernelsThatLoadAndOpenWithAComment) {
  for (const fs::path& folder : gpu_problems()) {
    const std::vector<fs::path> files = solution_files(folder / "solutions");
    EXPECT_THAT(files, Not(IsEmpty())) << folder;
    for (const fs::path& file : files) {
      EXPECT_TRUE(load_solution(file, load_problem(folder).definition).needs_gpu()) << file;
      EXPECT_THAT(read_text(file), StartsWith("// ")) << file;
    }
  }
}

}  // namespace
}  // namespace wd::forge
