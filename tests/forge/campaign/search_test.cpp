#include <cmath>
#include <random>
#include <set>

#include "forge/campaign/search/surrogate.h"
#include "forge/campaign/support.h"

namespace wd::forge {
namespace {

Tunable tunable(const std::string& source, const std::string& name = "kernel.cpp") {
  return Tunable(solution_from_source({name, source}, {}));
}

TEST(Tunable, ReadsAndRewritesEachKindOfDeclaration) {
  const Tunable kernel = tunable(
      "constexpr int kTile = 64;  // tune: 32 64 128\n"
      "#define STAGES 3 //tune: 2, 4\n"
      "int other = 1;  // one could tune: this\n"
      "// int old = 1;  // tune: 1 2\n"
      "// require: kTile * STAGES <= 256\n");
  EXPECT_EQ(kernel.describe(kernel.origin()), "kTile=64 STAGES=3");
  EXPECT_THAT(kernel.at({2, 0}).sources[0].content,
              HasSubstr("kTile = 128;  // tune: 32 64 128\n#define STAGES 2 //tune: 2, 4\n"));
  EXPECT_TRUE(kernel.allows({2, 0}));
  EXPECT_FALSE(kernel.allows({2, 1}));
  EXPECT_EQ(Tunable(kernel.at({0, 1})).family(), kernel.family());
  EXPECT_EQ(kernel.locate("kTile=32 STAGES=4"), (Point{0, 1}));
  const Tunable python = tunable("TILE: int = 8  # tune: 8 16\nFAST=True # tune: True False\n", "kernel.py");
  EXPECT_EQ(python.describe({1, 1}), "TILE=16 FAST=False");
}

TEST(Tunable, NamesAMalformedRequirement) {
  const Tunable kernel = tunable("int a = 1;  // tune: 1 2\n// require: b < 2\n");
  EXPECT_THAT(error_of([&] { std::ignore = kernel.allows({0}); }), HasSubstr("kernel.cpp: \"require: b < 2\""));
}

TEST(Surrogate, VisitsEachAllowedPointOnceAndThenStops) {
  const Tunable kernel = tunable("int a = 2; // tune: 1 2 3\nint b = 1; // tune: 1 2 3\n// require: a != b\n");
  std::vector<Trial> trials;
  std::set<Point> points;
  while (const std::optional<Point> point = propose(kernel, trials, trials.size())) {
    ASSERT_TRUE(kernel.allows(*point) && points.insert(*point).second);
    trials.push_back({*point, static_cast<double>(trials.size() % 3), trials.size() == 3});
  }
  EXPECT_EQ(trials.front().point, kernel.origin());
  EXPECT_EQ(points.size(), 6);
}

TEST(Surrogate, BeatsRandomSearchOfTwiceTheLength) {
  constexpr int kKnobs = 5;
  constexpr int kTrials = 20;
  std::string source;
  for (int i = 0; i < kKnobs; ++i) source += fmt::format("int k{} = 0; // tune: 0 1 2 3 4 5\n", i);
  const Tunable kernel = tunable(source);
  double searched = 0;
  double sampled = 0;
  for (unsigned seed = 0; seed < 6; ++seed) {
    std::mt19937 random(seed);
    const auto draw = [&] {
      Point point(kKnobs);
      for (int& value : point) value = static_cast<int>(random() % 6);
      return point;
    };
    const auto cost = [ideal = draw()](const Point& point) {
      double sum = 0.05 * std::abs(point[0] - ideal[0] + point[1] - ideal[1]);
      for (int i = 0; i < kKnobs; ++i) sum += 0.1 * std::abs(point[i] - ideal[i]);
      return sum;
    };
    std::vector<Trial> trials;
    double best_searched = 1e9;
    double best_sampled = 1e9;
    for (int i = 0; i < kTrials; ++i) {
      const Point point = propose(kernel, trials, i).value();
      trials.push_back({point, std::exp(cost(point))});
      best_searched = std::min(best_searched, cost(point));
      best_sampled = std::min({best_sampled, cost(draw()), cost(draw())});
    }
    searched += best_searched;
    sampled += best_sampled;
  }
  EXPECT_LT(searched, sampled);
}

}  // namespace
}  // namespace wd::forge
