#include "tune/search.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <regex>
#include <sstream>

#include "api/tuning_file.h"
#include "base/error.h"
#include "bench/host_device.h"
#include "tune/knobs.h"
#include "tune/stopwatch.h"

namespace wd::tune {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

bool is_highest(const Tuning& tuning, const Knob& knob) { return tuning.*knob.field == knob.highest; }
Tuning one_highest() { return with(wide_knob(0), wide_knob(0).highest); }
Tuning both_highest() { return with(wide_knob(1), wide_knob(1).highest, one_highest()); }

std::string text_of(const Finding& finding) { return finding.tuning ? tuning_text(*finding.tuning) : "none"; }

// Only one_highest() is not 100 us.
Finding search_with(const std::function<std::optional<Times>(int, Tokens)>& its_times) {
  return search({knobs_named({}), {}}, 5, 8, [&](const Tuning& tuning, int tokens, Tokens which) {
    return is_highest(tuning, wide_knob(0)) ? its_times(tokens, which) : Times{100, 100};
  });
}

TEST(Search, TriesFewValuesOfAWideKnob) {
  EXPECT_THAT(values_of({"", nullptr, 0, 4}), ElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(values_of({"", nullptr, 1, 16}), ElementsAre(1, 2, 3, 4, 6, 8, 12, 16));
  for (const Knob& knob : tuning_knobs()) {
    const std::vector<int> values = values_of(knob);
    EXPECT_LE(values.size(), 10);
    EXPECT_EQ(std::ranges::adjacent_find(values, std::greater_equal()), values.end());
    EXPECT_EQ(std::pair(values.front(), values.back()), std::pair(knob.lowest, knob.highest));
  }
}

TEST(Search, FindsAGainThatOpensAnother) {
  const Finding found = search({knobs_named({}), {}}, 5, 8, [](const Tuning& tuning, int, Tokens) {
    const double time = !is_highest(tuning, wide_knob(1)) ? 100 : is_highest(tuning, wide_knob(0)) ? 80 : 90;
    return Times{time, time};
  });
  EXPECT_EQ(text_of(found), tuning_text(both_highest()));
  EXPECT_EQ(std::tuple(found.fewest_tokens, found.planner_microseconds, found.microseconds), std::tuple(5, 100, 80));
}

TEST(Search, AStartGivesWhatNoSingleStepFindsAndLosesItsIdleKnobs) {
  const Stopwatch needs_both = [](const Tuning& tuning, int, Tokens) {
    return is_highest(tuning, wide_knob(0)) && is_highest(tuning, wide_knob(1)) ? Times{80, 80} : Times{100, 100};
  };
  EXPECT_EQ(text_of(search({knobs_named({}), {}}, 1, 1, needs_both)), "none");
  const Tuning start = with(wide_knob(2), wide_knob(2).lowest, both_highest());
  EXPECT_EQ(text_of(search({knobs_named({}), {start}}, 1, 1, needs_both)), tuning_text(both_highest()));
}

TEST(Search, KeepsNoGainThatIsSmallLuckyOneSidedOrChangesBits) {
  const auto on_fresh_tokens = [](std::optional<Times> times) {
    return text_of(search_with([&](int, Tokens which) { return which == Tokens::kFresh ? times : Times{50, 50}; }));
  };
  EXPECT_EQ(on_fresh_tokens(Times{98, 98}), tuning_text(one_highest()));
  EXPECT_EQ(on_fresh_tokens(Times{99.5, 99.5}), "none");
  EXPECT_EQ(on_fresh_tokens(Times{50, 101}), "none");
  EXPECT_EQ(on_fresh_tokens(std::nullopt), "none");
}

TEST(Search, ChoosesADesignOnlyWhereItBeatsTheRule) {
  const auto best_where_ring_takes = [](double time) {
    return text_of(search({knobs_named({}), {}, designs_named({})}, 1, 1, [&](const Tuning& tuning, int, Tokens) {
      return tuning.design == Design::kRing ? Times{time, time} : Times{100, 100};
    }));
  };
  EXPECT_EQ(best_where_ring_takes(85), "ring");
  EXPECT_EQ(best_where_ring_takes(100), "none");
  EXPECT_THAT(designs_named({"ring_"}), testing::IsEmpty());
  EXPECT_THAT(knobs_named({"design"}), testing::IsEmpty());
}

TEST(Search, ARangeShrinksWhereItsSmallestBatchWouldLose) {
  const Finding found = search_with([](int tokens, Tokens) { return tokens == 8 ? Times{90, 90} : Times{110, 90}; });
  EXPECT_EQ(std::pair(found.fewest_tokens, text_of(found)), std::pair(8, tuning_text(one_highest())));
}

// Once told to, it leaves the last call of a run out.
class ForgetfulDevice final : public bench::HostDevice {
 public:
  std::vector<double> time(measure::Repeats repeats, const std::function<void(int)>& call) override {
    return HostDevice::time({repeats.calls - skipped_, repeats.replays}, call);
  }
  void start_forgetting() { skipped_ = 1; }

 private:
  int skipped_ = 0;
};

TEST(Stopwatch, TimesWhatRunsAndRejectsARefusalOrAnotherOutput) {
  ForgetfulDevice device;
  const Stopwatch stopwatch = stopwatch_for(device, WD_DEVICE_CPU, bench::plain_model(64, 32, 4, 2));
  EXPECT_EQ(stopwatch({}, 3, Tokens::kSearch), (Times{ForgetfulDevice::kCallTime, ForgetfulDevice::kCallTime}));
  EXPECT_EQ(stopwatch(with(wide_knob(0), -1), 3, Tokens::kSearch), std::nullopt);
  device.start_forgetting();
  EXPECT_EQ(stopwatch({}, 3, Tokens::kSearch), std::nullopt);
}

TEST(Space, NeverVariesAKnobThatChangesBits) {
  EXPECT_THAT(knobs_named({}), testing::Each(testing::Field(&Knob::changes_bits, false)));
  EXPECT_EQ(knobs_named({std::string(wide_knob(0).name)}).front().name, wide_knob(0).name);
  EXPECT_THAT([] { knobs_named({"zz"}); }, ThrowsMessage<Error>(HasSubstr("--vary has 'zz'")));
}

TEST(Space, TheSearchProblemsNameOnlyLaunchParametersThatATableMayHold) {
  const std::regex declaration(R"(constexpr int (\w+) = .*// tune: kAuto (.*))");
  int declarations = 0;
  for (const char* problem : {"moe_fp8", "moe_mxfp4"}) {
    std::ifstream source(fs::path(WD_PROBLEMS) / problem / "templates/settings.cu");
    std::smatch parts;
    for (std::string line; std::getline(source, line);) {
      if (!std::regex_match(line, parts, declaration)) continue;
      ++declarations;
      EXPECT_THAT(knobs_named({}), testing::Contains(testing::Field(&Knob::name, parts.str(1)))) << line;
      std::istringstream values(parts.str(2));
      for (std::string value; values >> value;) EXPECT_NO_THROW(parse_tuning((parts.str(1) + "=" + value).c_str()));
    }
  }
  EXPECT_GT(declarations, 4);
}

TEST(Space, StartsFromTheWinnersOfARun) {
  const fs::path run = fs::path(testing::TempDir()) / fmt::format("wd-run-{}", std::random_device()());
  fs::create_directories(run / "best/moe/src");
  const auto line = [](const Knob& knob, const auto& value) {
    return fmt::format("constexpr int {} = {};  // tune: kAuto 1 2\r\n", knob.name, value);
  };
  std::ofstream(run / "best/other.cu") << "constexpr int kTile = 64;  // tune: 32 64\n";
  EXPECT_THAT([&] { winners_in(run); }, ThrowsMessage<Error>(HasSubstr("holds no kernel")));
  EXPECT_THAT([&] { winners_in(run / "best"); }, ThrowsMessage<Error>(HasSubstr("not a warpforge run")));

  const fs::path source = run / "best/moe/src/settings.cu";
  std::ofstream(source) << line(wide_knob(0), wide_knob(0).highest) << line(wide_knob(1), "kAuto")
                        << line(knob_that_changes_bits(), knob_that_changes_bits().highest);
  const std::vector<Tuning> winners = winners_in(run);
  ASSERT_EQ(winners.size(), 1);
  EXPECT_EQ(tuning_text(winners[0]), tuning_text(one_highest()));

  std::ofstream(source) << line(wide_knob(0), "99999999999");
  EXPECT_THAT([&] { winners_in(source); }, ThrowsMessage<Error>(HasSubstr("must be kAuto, or from")));
  fs::remove_all(run);
}

}  // namespace
}  // namespace wd::tune
